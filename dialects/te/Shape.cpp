#include "dialects/te/Shape.h"

#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;
using namespace mlir::te;

static RankedTensorType getUnderlyingTensor(Type type) {
  if (auto quantized = dyn_cast<QuantizedType>(type))
    return quantized.getCodes();
  if (auto groups = dyn_cast<GroupsType>(type))
    return groups.getBufferType();
  return cast<RankedTensorType>(type);
}

Shape te::getShape(Type type) {
  RankedTensorType tensor = getUnderlyingTensor(type);
  Shape shape;
  unsigned next = 0;
  for (int64_t size : tensor.getShape()) {
    if (ShapedType::isStatic(size)) {
      shape.push_back({size});
      continue;
    }
    auto dims = cast<DimsAttr>(tensor.getEncoding());
    shape.push_back({dims.getBounds()[next], dims.getNames()[next]});
    ++next;
  }
  return shape;
}

Type te::getElementType(Type type) { return getUnderlyingTensor(type).getElementType(); }

RankedTensorType te::getTensorType(ArrayRef<Dim> shape, Type elementType) {
  SmallVector<int64_t> sizes, bounds;
  SmallVector<StringAttr> names;
  for (Dim dim : shape) {
    sizes.push_back(dim.isFixed() ? dim.bound : ShapedType::kDynamic);
    if (!dim.isFixed()) {
      names.push_back(dim.name);
      bounds.push_back(dim.bound);
    }
  }
  if (names.empty())
    return RankedTensorType::get(sizes, elementType);
  return RankedTensorType::get(sizes, elementType,
                               DimsAttr::get(elementType.getContext(), names, bounds));
}

Type te::withShape(Type type, ArrayRef<Dim> shape) {
  RankedTensorType tensor = getTensorType(shape, getElementType(type));
  if (auto quantized = dyn_cast<QuantizedType>(type))
    return quantized.withCodes(tensor);
  return tensor;
}

RankedTensorType te::withElementType(Type type, Type elementType) {
  return getTensorType(getShape(type), elementType);
}

bool te::isFloatTensor(Type type) {
  return isa<RankedTensorType>(type) &&
         isa<BFloat16Type, Float16Type, Float32Type>(getElementType(type));
}

bool te::haveSameCount(ArrayRef<Dim> lhs, ArrayRef<Dim> rhs) {
  auto isBalanced = [&](Dim dim) {
    return dim.isFixed() || llvm::count(lhs, dim) == llvm::count(rhs, dim);
  };
  return getMaxElements(lhs) == getMaxElements(rhs) && llvm::all_of(lhs, isBalanced) &&
         llvm::all_of(rhs, isBalanced);
}

int64_t te::getMaxElements(ArrayRef<Dim> shape) {
  int64_t count = 1;
  for (Dim dim : shape)
    count *= dim.bound;
  return count;
}

Shape te::getRowShape(Type type) {
  Shape shape = getShape(type);
  if (!shape.empty())
    shape.pop_back();
  return shape;
}

int64_t te::getColumns(Type type) {
  Shape shape = getShape(type);
  return shape.empty() ? 1 : shape.back().bound;
}

ProgramDims::ProgramDims(Operation *module) : context(module->getContext()) {
  auto collect = [&](TypeRange types) {
    for (Type type : types) {
      if (!isa<RankedTensorType, QuantizedType>(type))
        continue;
      for (Dim dim : getShape(type))
        if (!dim.isFixed() && !llvm::is_contained(dims, dim))
          dims.push_back(dim);
    }
  };
  for (auto function : module->getRegion(0).getOps<FunctionOpInterface>()) {
    collect(function.getArgumentTypes());
    collect(function.getResultTypes());
  }
}

AffineExpr ProgramDims::getElements(ArrayRef<Dim> shape) const {
  // Symbols go in program order, so that equal counts are equal expressions.
  AffineExpr count = getAffineConstantExpr(1, context);
  for (auto [index, dim] : llvm::enumerate(dims))
    for (int64_t repeats = llvm::count(shape, dim); repeats > 0; --repeats)
      count = count * getAffineSymbolExpr(index, context);
  for (Dim dim : shape)
    if (dim.isFixed())
      count = count * dim.bound;
  return count;
}

AffineMap ProgramDims::getMap(ArrayRef<AffineExpr> sizes) const {
  return AffineMap::get(0, dims.size(), sizes, context);
}

int64_t ProgramDims::getBound(AffineExpr size) const {
  SmallVector<AffineExpr> bounds;
  for (Dim dim : dims)
    bounds.push_back(getAffineConstantExpr(dim.bound, context));
  return cast<AffineConstantExpr>(size.replaceSymbols(bounds)).getValue();
}
