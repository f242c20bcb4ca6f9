// Hides the header of this name, so that the adapters for `cuda` run on the stand-in device where there is no
// GPU.
#pragma once

#include "cambricon/platform.h"
