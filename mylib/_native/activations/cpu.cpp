#include "activations/passes.h"
#include "common/elementwise.h"
