#include "dialects/kernel/Annotations.h"
