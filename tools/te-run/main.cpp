#include "te/Runner/Backend.h"

int main(int argc, char **argv) {
  using namespace mlir::te::runner;
  return runMain(argc, argv, {getCudaDevice(), getCpuDevice()});
}
