#pragma once

#include "flash/cuda_platform.h"
