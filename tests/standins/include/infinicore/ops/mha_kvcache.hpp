#include "../ops.hpp"
