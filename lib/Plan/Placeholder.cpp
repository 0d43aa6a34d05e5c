#include "te/Plan/Passes.h"
