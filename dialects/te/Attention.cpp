#include "dialects/te/Attention.h"

using namespace mlir;
using namespace mlir::te;

static bool holdsMask(Region &body) {
  return !body.empty() && body.getNumArguments() > 0 && body.getArgument(0).getType().isInteger();
}

Block *te::findAttentionBody(MutableArrayRef<Region> bodies, bool isMask) {
  for (Region &body : bodies)
    if (holdsMask(body) == isMask)
      return &body.front();
  return nullptr;
}

ParseResult te::parseAttentionBodies(OpAsmParser &parser,
                                     SmallVectorImpl<std::unique_ptr<Region>> &bodies) {
  for (StringRef keyword : {"scores", "mask"}) {
    SMLoc place = parser.getCurrentLocation();
    if (parser.parseOptionalKeyword(keyword))
      continue;
    Region &body = *bodies.emplace_back(std::make_unique<Region>());
    if (parser.parseRegion(body))
      return failure();
    if (holdsMask(body) != (keyword == "mask"))
      return parser.emitError(place, "`scores` takes an f32 first, and `mask` an i32");
  }
  return success();
}

void te::printAttentionBodies(OpAsmPrinter &printer, Operation *, MutableArrayRef<Region> bodies) {
  for (Region &body : bodies) {
    printer << (holdsMask(body) ? " mask " : " scores ");
    printer.printRegion(body);
  }
}

/// Of one head of one sequence.
static int64_t countVisiblePairs(AttentionConfigAttr config, int64_t queries, int64_t keys) {
  int64_t shift = config.getBottomRight() ? keys - queries : 0;
  int64_t left = config.getWindowLeft(), right = config.getRightReach();
  int64_t pairs = 0;
  for (int64_t diagonal = shift; diagonal < shift + queries; ++diagonal) {
    int64_t begin = left < 0 || left > diagonal ? 0 : diagonal - left;
    int64_t end = right < 0 || right >= keys - diagonal ? keys : diagonal + right + 1;
    pairs += std::max<int64_t>(end - begin, 0);
  }
  return pairs;
}

int64_t te::countAttentionFlops(AttentionConfigAttr config, int64_t batch, int64_t queries,
                                int64_t keys, int64_t keySize, int64_t valueSize, bool isBackward) {
  // Backward forms the scores again, and has two products for each of forward's.
  int64_t depth = isBackward ? 3 * keySize + 2 * valueSize : keySize + valueSize;
  uint64_t flops = 2;
  for (int64_t factor : {batch, config.getHeads(), countVisiblePairs(config, queries, keys), depth})
    flops = llvm::SaturatingMultiply(flops, uint64_t(factor));
  return int64_t(std::min<uint64_t>(flops, std::numeric_limits<int64_t>::max()));
}
