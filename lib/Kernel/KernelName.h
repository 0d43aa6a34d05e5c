// The symbol of a kernel, which may be named after one of the user's layers.

#ifndef TE_LIB_KERNEL_KERNELNAME_H
#define TE_LIB_KERNEL_KERNELNAME_H

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/Twine.h"

namespace mlir::te::kernel {

/// A C identifier, short enough to name a file of --dump-dir.
inline std::string toKernelName(const llvm::Twine &words) {
  constexpr size_t kLongest = 160;
  std::string name = words.str().substr(0, kLongest);
  std::ranges::replace_if(name, [](char c) { return !llvm::isAlnum(c); }, '_');
  return llvm::isDigit(name.front()) ? "_" + name : name;
}

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_KERNELNAME_H
