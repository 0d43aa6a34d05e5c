#include "dialects/te/Signature.h"

using namespace mlir;
using namespace mlir::te;

static Port readPort(DictionaryAttr attrs, const Twine &defaultName, Role defaultRole, Type type) {
  auto name = attrs ? attrs.getAs<StringAttr>(kNameAttr) : nullptr;
  auto role = attrs ? attrs.getAs<RoleAttr>(kRoleAttr) : nullptr;
  return {name ? name : StringAttr::get(type.getContext(), defaultName),
          role ? role.getValue() : defaultRole, type};
}

Port te::getArgumentPort(func::FuncOp entry, unsigned index) {
  return readPort(entry.getArgAttrDict(index), "arg" + Twine(index), Role::Input,
                  entry.getArgumentTypes()[index]);
}

Port te::getResultPort(func::FuncOp entry, unsigned index) {
  return readPort(entry.getResultAttrDict(index), "result" + Twine(index), Role::Output,
                  entry.getResultTypes()[index]);
}

Port te::getPort(BlockArgument argument) {
  return getArgumentPort(cast<func::FuncOp>(argument.getOwner()->getParentOp()),
                         argument.getArgNumber());
}

Port te::getReturnedPort(OpOperand &returned) {
  return getResultPort(cast<func::FuncOp>(returned.getOwner()->getParentOp()),
                       returned.getOperandNumber());
}

std::string te::getGradientName(const Port &port) { return "grad." + port.name.str(); }

void te::updateSignature(func::FuncOp entry) {
  entry.setType(FunctionType::get(entry.getContext(), entry.front().getArgumentTypes(),
                                  entry.front().getTerminator()->getOperandTypes()));
}

DictionaryAttr te::getPortAttrs(StringAttr name, Role role) {
  MLIRContext *context = name.getContext();
  return DictionaryAttr::get(context, {NamedAttribute(kNameAttr, name),
                                       NamedAttribute(kRoleAttr, RoleAttr::get(context, role))});
}

std::string te::getPartName(const Port &port, unsigned part) {
  constexpr const char *kSuffixes[] = {".data", ".scale_inv", ".amax"};
  return port.name.str() + (isa<QuantizedType>(port.type) ? kSuffixes[part] : "");
}

SmallVector<ProgramTensor> te::getProgramTensors(ModuleOp module) {
  SmallVector<ProgramTensor> tensors;
  DenseSet<StringAttr> seen;
  auto add = [&](Port port, FloatAttr initial) {
    if (port.role == Role::Saved || port.role == Role::Record || !seen.insert(port.name).second)
      return;
    for (auto [part, storage] : llvm::enumerate(getStorage(port.type)))
      tensors.push_back({getPartName(port, part), port, unsigned(part), storage,
                         initial ? float(initial.getValueAsDouble()) : 0});
  };
  for (auto entry : module.getOps<func::FuncOp>()) {
    for (unsigned index : llvm::seq(entry.getNumArguments()))
      add(getArgumentPort(entry, index), entry.getArgAttrOfType<FloatAttr>(index, kInitialAttr));
    for (unsigned index : llvm::seq(entry.getNumResults()))
      add(getResultPort(entry, index), nullptr);
  }
  return tensors;
}
