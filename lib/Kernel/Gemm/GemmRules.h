// The `gemms` option of te-generate-gemms.

#ifndef TE_LIB_KERNEL_GEMM_GEMMRULES_H
#define TE_LIB_KERNEL_GEMM_GEMMRULES_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/Error.h"

namespace mlir::te::kernel {

enum class GemmUse : uint8_t { Auto, Library, Alone, Fused };

/// What the rules say of one GEMM. The cost model chooses the rest.
struct GemmChoice {
  GemmUse use = GemmUse::Auto;
  /// The caller launches each run anew, so the cost model counts the host's time too.
  bool isEager = false;
  std::optional<int64_t> columns, threads, cluster, rasterGroup, stages;
  /// For cuBLASLt, as the runtime names it.
  std::string algorithm;

  bool hasTiling() const { return columns || threads || cluster || rasterGroup || stages; }
};

class GemmRules {
public:
  static llvm::Expected<GemmRules> parse(StringRef text);

  /// `label` is as in the report, such as "mlp.down_proj.dgrad".
  GemmChoice getFor(StringRef label) const;

  /// The first pattern that none of `labels` contains.
  std::optional<StringRef> findUnmatched(ArrayRef<std::string> labels) const;

private:
  struct Setting {
    std::string pattern, text;
  };

  SmallVector<Setting> settings;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_GEMM_GEMMRULES_H
