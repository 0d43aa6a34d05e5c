#ifndef TE_DRIVER_REGISTRATION_H
#define TE_DRIVER_REGISTRATION_H

#include "mlir/IR/DialectRegistry.h"

namespace mlir::te {

/// The project's dialects and those that they use.
void registerDialects(DialectRegistry &registry);

/// Makes every pass and pipeline available by name.
void registerAllPasses();

} // namespace mlir::te

#endif // TE_DRIVER_REGISTRATION_H
