#ifndef TE_LIB_CUDA_TILEPROGRAMPRINTER_H
#define TE_LIB_CUDA_TILEPROGRAMPRINTER_H

#include "dialects/kernel/Ops.h"

#include <set>

namespace mlir::te::cuda {

/// The parts of a kernel's translation unit.
struct KernelText {
  std::set<std::string> headers;
  std::string declarations;
  std::string body;
  /// A statement for each tile program, once it has asked for its first data.
  std::string guard;
  /// How many structs have been declared for device calls.
  int structs = 0;
};

/// Appends the statements that run CTA number `cta` of a scheduled tile program, and what they
/// need. `index` tells the tile program from the others of its kernel. Returns the name of its
/// schedule.
std::string printTileProgram(kernel::TileProgramOp tileProgram, unsigned index, KernelText &text);

/// The same for the tile program's te_kernel.rehearse ops alone. Appends nothing if it has none.
void printRehearsal(kernel::TileProgramOp tileProgram, unsigned index, KernelText &text);

/// The te::Slots of each te_kernel.rehearse of a kernel, by default as a list of arguments.
std::string spellSlots(kernel::KernelOp kernel, StringRef separator = ",");

/// What stands before a kernel: the includes and the declarations of `text`.
std::string spellPreamble(const KernelText &text);

/// Whether `tileProgram` is an epilogue that works on one tile while its GEMM multiplies the next.
bool runsBesideProducts(kernel::TileProgramOp tileProgram);

} // namespace mlir::te::cuda

#endif // TE_LIB_CUDA_TILEPROGRAMPRINTER_H
