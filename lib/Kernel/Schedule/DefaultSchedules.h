// The schedules that measured fastest, on an H200 and within whole training steps.

#ifndef TE_LIB_KERNEL_SCHEDULE_DEFAULTSCHEDULES_H
#define TE_LIB_KERNEL_SCHEDULE_DEFAULTSCHEDULES_H

#include "Schedule.h"

namespace mlir::te::kernel {

/// Fills in what `given` leaves open, apart from `reversed`. The result need not be legal yet.
Preferences completePreferences(TileProgramOp tileProgram, Preferences given);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_SCHEDULE_DEFAULTSCHEDULES_H
