#include "te/Cuda/Emitter.h"

using namespace mlir;

ArrayRef<te::DeviceHeader> te::getDeviceHeaders() {
  static const DeviceHeader headers[] = {
#include "te/Cuda/DeviceHeaders.inc"
  };
  return headers;
}
