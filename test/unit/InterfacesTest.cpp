// Passes ask ops and keep no lists of them, so an op that gives no answer must not go unnoticed.

#include "lib/Transforms/Autodiff/Differentiable.h"
#include "te/Transforms/Passes.h"

#include <gmock/gmock.h>

using namespace mlir;
using namespace mlir::te;
using testing::ElementsAre;
using testing::IsEmpty;

namespace {

struct SilentOp : Op<SilentOp> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(SilentOp)
  using Op::Op;
  static StringRef getOperationName() { return "te.silent"; }
  static ArrayRef<StringRef> getAttributeNames() { return {}; }
};

class Interfaces : public testing::Test {
protected:
  Interfaces() {
    DialectRegistry registry;
    registerGradientRules(registry);
    context.appendDialectRegistry(registry);
    dialect = context.getOrLoadDialect<TEDialect>();
  }

  /// The ops that do not either implement `Interface` or decline it. A composite may do neither.
  template <class Interface, template <class> class Decline>
  std::vector<std::string> findUndecided() {
    std::vector<std::string> names;
    for (RegisteredOperationName op : context.getRegisteredOperations()) {
      if (op.getDialectNamespace() != "te")
        continue;
      bool implements = op.hasInterface<Interface>(), declines = op.hasTrait<Decline>();
      bool isExempt =
          op.hasInterface<CompositeOpInterface>() || op.hasTrait<OpTrait::IsTerminator>();
      if (implements == declines && (implements || !isExempt))
        names.push_back(op.getStringRef().str());
    }
    return names;
  }

  auto findUnmapped() { return findUndecided<DimensionMappingOpInterface, OpaqueDimensions>(); }
  auto findUndifferentiated() { return findUndecided<DifferentiableOpInterface, NoGradient>(); }

  MLIRContext context{MLIRContext::Threading::DISABLED};
  TEDialect *dialect;
};

TEST_F(Interfaces, EveryOpMapsItsDimensionsOrDeclines) {
  EXPECT_THAT(findUnmapped(), IsEmpty()) << "give each either TE_Mapped or TE_OpaqueDimensions";
}

TEST_F(Interfaces, EveryOpHasAGradientOrDeclines) {
  EXPECT_THAT(findUndifferentiated(), IsEmpty())
      << "give each either a rule in lib/Transforms/Autodiff or TE_NoGradient";
}

TEST_F(Interfaces, AnOpThatSaysNothingIsFound) {
  RegisteredOperationName::insert<SilentOp>(*dialect);
  EXPECT_THAT(findUnmapped(), ElementsAre("te.silent"));
  EXPECT_THAT(findUndifferentiated(), ElementsAre("te.silent"));
}

} // namespace
