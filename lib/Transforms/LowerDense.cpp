#include "dialects/te/Ops.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::te {
#define GEN_PASS_DEF_LOWERDENSEPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

using Dimensions = SmallVector<int64_t>;

static Dimensions getOtherDimensions(Value value, ArrayRef<int64_t> contracting) {
  return llvm::filter_to_vector(llvm::seq<int64_t>(cast<ShapedType>(value.getType()).getRank()),
                                [&](int64_t dim) { return !llvm::is_contained(contracting, dim); });
}

static Dimensions join(Dimensions first, ArrayRef<int64_t> second) {
  llvm::append_range(first, second);
  return first;
}

static Shape getSizes(Value value, ArrayRef<int64_t> dimensions) {
  Shape shape = getShape(value.getType());
  return llvm::map_to_vector<4>(dimensions, [&](int64_t dim) { return shape[dim]; });
}

static Value reshape(ImplicitLocOpBuilder &builder, Value value, ArrayRef<Dim> shape) {
  return builder.createOrFold<ReshapeOp>(getTensorType(shape, getElementType(value.getType())),
                                         value);
}

/// Puts the dimensions of `value` in the order `permutation`, and gives the result `shape`.
static Value arrange(ImplicitLocOpBuilder &builder, Value value, ArrayRef<int64_t> permutation,
                     ArrayRef<Dim> shape) {
  if (!llvm::is_sorted(permutation)) {
    Type type = getTensorType(getSizes(value, permutation), getElementType(value.getType()));
    value = TransposeOp::create(builder, type, value, permutation);
  }
  return reshape(builder, value, shape);
}

static void lower(DenseOp op, StringRef layer) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  Value input = op.getInput(), kernel = op.getKernel(), bias = op.getBias();

  // The pairs go in the input's order: if one operand must be transposed, let it be the weight.
  auto pairs = llvm::to_vector_of<std::pair<int64_t, int64_t>>(
      llvm::map_range(llvm::enumerate(op.getInputContracting()), [&](auto dim) {
        return std::pair(dim.value(), op.getKernelContracting()[dim.index()]);
      }));
  llvm::sort(pairs);
  Dimensions inputSummed(llvm::make_first_range(pairs));
  Dimensions kernelSummed(llvm::make_second_range(pairs));
  Dimensions inputKept = getOtherDimensions(input, inputSummed);
  Dimensions kernelKept = getOtherDimensions(kernel, kernelSummed);

  Dim depth{getMaxElements(getSizes(kernel, kernelSummed))};
  Dim width{getMaxElements(getSizes(kernel, kernelKept))};
  Shape shape = inputKept.empty() ? Shape{Dim{1}} : getSizes(input, inputKept);
  shape.push_back(depth);
  input = arrange(builder, input, join(inputKept, inputSummed), shape);

  bool isColumnwise = llvm::is_sorted(join(kernelSummed, kernelKept));
  kernel = isColumnwise ? reshape(builder, kernel, {depth, width})
                        : arrange(builder, kernel, join(kernelKept, kernelSummed), {width, depth});
  if (bias)
    bias = reshape(builder, bias, width);

  shape.back() = width;
  Value product = GemmOp::create(builder, getTensorType(shape, op.getType().getElementType()),
                                 GemmRole::Fprop, input, Direction::Rowwise, kernel,
                                 isColumnwise ? Direction::Columnwise : Direction::Rowwise, bias,
                                 layer, op.getRecipeAttr(), op.getQuantizedOutput());
  op.replaceAllUsesWith(reshape(builder, product, getShape(op.getType())));
  op.erase();
}

static void lower(GroupedDenseOp op, StringRef layer) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  auto type =
      GroupsType::forRowsOf(op.getInput().getType(), op.getKernel().getType().getDimSize(0));
  auto table = GroupTableOp::create(builder, type, /*new_errors=*/Type(), op.getGroupSizes(),
                                    op.getGroupOffsets(), /*errors=*/Value());
  Value product = GroupedGemmOp::create(
      builder, op.getType(), GemmRole::Fprop, op.getInput(), Direction::Rowwise, op.getKernel(),
      op.getTransposed() ? Direction::Rowwise : Direction::Columnwise, op.getBias(),
      /*alpha=*/Value(), table.getGroups(), layer, op.getRecipeAttr());
  op.replaceAllUsesWith(product);
  op.erase();
}

/// The name of the entry value that `kernel` comes from, or those of the entry values that it
/// joins.
static std::string suggestName(Value kernel) {
  Operation *producer = kernel.getDefiningOp();
  if (isa_and_present<ConvertOp, ReshapeOp, TransposeOp, ConcatOp, FanOutOp>(producer))
    return llvm::join(llvm::map_to_vector(producer->getOperands(), suggestName), "+");
  auto entry = dyn_cast<func::FuncOp>(kernel.getParentBlock()->getParentOp());
  if (producer || !entry || !kernel.getParentBlock()->isEntryBlock())
    return "dense";
  auto attribute =
      entry.getArgAttrOfType<StringAttr>(cast<BlockArgument>(kernel).getArgNumber(), kNameAttr);
  StringRef name = attribute ? attribute.getValue() : "";
  name.consume_back(".weight");
  return name.empty() ? "dense" : name.str();
}

namespace {
struct LowerDense : te::impl::LowerDensePassBase<LowerDense> {
  void runOnOperation() override {
    llvm::StringSet<> names;
    getOperation().walk([&](Operation *op) {
      if (auto name = op->getAttrOfType<StringAttr>("layer"))
        names.insert(name);
    });
    llvm::StringMap<unsigned> lastSuffixes;
    auto invent = [&](const std::string &stem) {
      std::string name = stem;
      while (!names.insert(name).second)
        name = stem + "_" + std::to_string(++lastSuffixes[stem]);
      return name;
    };
    getOperation().walk([&](Operation *any) {
      TypeSwitch<Operation *>(any).Case<DenseOp, GroupedDenseOp>([&](auto op) {
        lower(op, op.getLayer() ? op.getLayer()->str() : invent(suggestName(op.getKernel())));
      });
    });
  }
};
} // namespace
