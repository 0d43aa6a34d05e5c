#include "te/Transforms/Passes.h"
