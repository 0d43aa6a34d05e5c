// The calling convention of a program. Its entry points are func.func ops whose arguments and
// results carry `te.name` and `te.role`; values of one name are one tensor to the caller.

#ifndef TE_DIALECTS_TE_SIGNATURE_H
#define TE_DIALECTS_TE_SIGNATURE_H

#include "dialects/te/Storage.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace mlir::te {

constexpr StringLiteral kForwardEntry = "forward";
constexpr StringLiteral kBackwardEntry = "backward";
constexpr StringLiteral kUpdateScalesEntry = "update_scales";
constexpr StringLiteral kQuantizeWeightsEntry = "quantize_weights";

/// A declared entry point that takes a gradient of this name has the backward pass compute it.
constexpr StringLiteral kGradientNormName = "grad_norm";

constexpr StringLiteral kNameAttr = "te.name";
constexpr StringLiteral kRoleAttr = "te.role";
/// On an argument: no gradient is wanted for it.
constexpr StringLiteral kFrozenAttr = "te.frozen";
/// On a state argument: the FP32 value that all its elements start from, if not zero.
constexpr StringLiteral kInitialAttr = "te.initial";
/// On the scales of delayed scaling: the name of each slot.
constexpr StringLiteral kSlotsAttr = "te.slots";
/// On an output or input of @forward: the layer under whose recipe that output, or that input's
/// gradient, is returned in FP8.
constexpr StringLiteral kFp8ResultAttr = "te.fp8_result";
/// On a module: the name of the entry point that te-cut-at-amaxes cut it from. It has its recipe
/// applied, and its inputs and outputs may be whatever can be saved.
constexpr StringLiteral kSegmentAttr = "te.segment_of";
/// On a module: the layers that have the first slots of delayed scaling, even if it lacks some.
constexpr StringLiteral kSlotLayersAttr = "te.slot_layers";

/// An argument or result of an entry point.
struct EntryValue {
  /// `argN` or `resultN` unless the IR names it.
  StringAttr name;
  /// Input or Output unless the IR says otherwise.
  Role role;
  Type type;
};

EntryValue getEntryArgument(func::FuncOp entry, unsigned index);
EntryValue getEntryResult(func::FuncOp entry, unsigned index);
EntryValue getEntryValue(BlockArgument argument);
/// `returned` is an operand of an entry point's return.
EntryValue getReturnedValue(OpOperand &returned);

/// The name of the gradient of an entry value.
std::string getGradientName(const EntryValue &entryValue);

/// Gives `entry` the types that its arguments and returned values now have.
void updateSignature(func::FuncOp entry);

/// The attributes that make an argument or result this entry value.
DictionaryAttr getEntryValueAttrs(StringAttr name, Role role);

/// The name of buffer `part` of getStorage(entryValue.type): the entry value's own, or for a
/// quantized entry value NAME.data, NAME.scale_inv and NAME.amax.
std::string getPartName(const EntryValue &entryValue, unsigned part);

/// A buffer that the caller owns.
struct ProgramTensor {
  std::string name;
  EntryValue entryValue;
  /// Its index in getStorage(entryValue.type).
  unsigned part;
  Storage storage;
  float initialValue;
};

/// Every tensor of the program once, in order of first appearance. Saved values and the record
/// flag are not among them.
SmallVector<ProgramTensor> getProgramTensors(ModuleOp module);

/// Checks what no single op can: that the functions are entry points, that their entry values
/// agree, and that each run-time dimension has one bound. The rest of this file assumes as much.
LogicalResult verifyProgram(ModuleOp module);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_SIGNATURE_H
