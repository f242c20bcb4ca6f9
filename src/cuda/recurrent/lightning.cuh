#pragma once

#include "cuda/recurrent/pool.cuh"

cudaError_t launch_recurrent(const recurrent_params &a, const launch_site &site);
cudaError_t launch_chunked(const recurrent_params &a, const launch_site &site);
