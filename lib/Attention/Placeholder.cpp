#include "te/Attention/Passes.h"
