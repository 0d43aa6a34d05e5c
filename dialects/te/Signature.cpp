#include "dialects/te/Signature.h"

using namespace mlir;
using namespace mlir::te;

static EntryValue readEntryValue(DictionaryAttr attrs, const Twine &defaultName, Role defaultRole,
                                 Type type) {
  auto name = attrs ? attrs.getAs<StringAttr>(kNameAttr) : nullptr;
  auto role = attrs ? attrs.getAs<RoleAttr>(kRoleAttr) : nullptr;
  return {name ? name : StringAttr::get(type.getContext(), defaultName),
          role ? role.getValue() : defaultRole, type};
}

EntryValue te::getEntryArgument(func::FuncOp entry, unsigned index) {
  return readEntryValue(entry.getArgAttrDict(index), "arg" + Twine(index), Role::Input,
                        entry.getArgumentTypes()[index]);
}

EntryValue te::getEntryResult(func::FuncOp entry, unsigned index) {
  return readEntryValue(entry.getResultAttrDict(index), "result" + Twine(index), Role::Output,
                        entry.getResultTypes()[index]);
}

EntryValue te::getEntryValue(BlockArgument argument) {
  return getEntryArgument(cast<func::FuncOp>(argument.getOwner()->getParentOp()),
                          argument.getArgNumber());
}

EntryValue te::getReturnedValue(OpOperand &returned) {
  return getEntryResult(cast<func::FuncOp>(returned.getOwner()->getParentOp()),
                        returned.getOperandNumber());
}

std::string te::getGradientName(const EntryValue &entryValue) {
  return "grad." + entryValue.name.str();
}

void te::updateSignature(func::FuncOp entry) {
  entry.setType(FunctionType::get(entry.getContext(), entry.front().getArgumentTypes(),
                                  entry.front().getTerminator()->getOperandTypes()));
}

DictionaryAttr te::getEntryValueAttrs(StringAttr name, Role role) {
  MLIRContext *context = name.getContext();
  return DictionaryAttr::get(context, {NamedAttribute(kNameAttr, name),
                                       NamedAttribute(kRoleAttr, RoleAttr::get(context, role))});
}

std::string te::getPartName(const EntryValue &entryValue, unsigned part) {
  constexpr const char *kSuffixes[] = {".data", ".scale_inv", ".amax"};
  return entryValue.name.str() + (isa<QuantizedType>(entryValue.type) ? kSuffixes[part] : "");
}

SmallVector<ProgramTensor> te::getProgramTensors(ModuleOp module) {
  SmallVector<ProgramTensor> tensors;
  DenseSet<StringAttr> seen;
  auto add = [&](EntryValue entryValue, FloatAttr initial) {
    if (entryValue.role == Role::Saved || entryValue.role == Role::Record ||
        !seen.insert(entryValue.name).second)
      return;
    for (auto [part, storage] : llvm::enumerate(getStorage(entryValue.type)))
      tensors.push_back({getPartName(entryValue, part), entryValue, unsigned(part), storage,
                         initial ? float(initial.getValueAsDouble()) : 0});
  };
  for (auto entry : module.getOps<func::FuncOp>()) {
    for (unsigned index : llvm::seq(entry.getNumArguments()))
      add(getEntryArgument(entry, index), entry.getArgAttrOfType<FloatAttr>(index, kInitialAttr));
    for (unsigned index : llvm::seq(entry.getNumResults()))
      add(getEntryResult(entry, index), nullptr);
  }
  return tensors;
}
