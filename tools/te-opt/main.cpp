#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "te/Driver/Registration.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  mlir::te::registerDialects(registry);
  mlir::te::registerAllPasses();
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "TE-MLIR pass driver\n", registry));
}
