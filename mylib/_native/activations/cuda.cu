#include "activations/passes.h"
#include "common/elementwise.cuh"
