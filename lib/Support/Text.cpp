#include "te/Support/Text.h"

#include "te/Support/Limits.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

using namespace mlir;
using namespace mlir::te;
using llvm::Error;

static Error refuseSize(const Twine &size) {
  return llvm::createStringError("has " + size + ", but at most " + Twine(limits::kTextBytes) +
                                 " bytes are read; split it");
}

static Error refuseNesting(StringRef text, StringRef rest) {
  return llvm::createStringError(
      "is nested too deeply: line " + Twine(text.drop_back(rest.size()).count('\n') + 1) +
      " passes the limit of " + Twine(limits::kNesting) + " levels; flatten it");
}

/// `rest` starts with the opening quote.
static void skipString(StringRef &rest) {
  size_t end = 1;
  while (end < rest.size() && rest[end] != '"')
    end += rest[end] == '\\' ? 2 : 1;
  rest = rest.substr(end + 1);
}

StringRef te::dropByteOrderMark(StringRef text) {
  text.consume_front("\xEF\xBB\xBF");
  return text;
}

llvm::Expected<llvm::json::Value> te::parseJson(StringRef text) {
  if (std::ssize(text) > limits::kTextBytes)
    return refuseSize(Twine(text.size()) + " bytes");
  text = dropByteOrderMark(text);
  int64_t depth = 0;
  for (StringRef rest = text; !rest.empty();) {
    char next = rest.front();
    if (next == '"') {
      skipString(rest);
      continue;
    }
    depth += int(next == '[' || next == '{') - int(next == ']' || next == '}');
    if (depth > limits::kNesting)
      return refuseNesting(text, rest);
    rest = rest.drop_front();
  }
  llvm::Expected<llvm::json::Value> value = llvm::json::parse(text);
  if (!value)
    return llvm::createStringError("is not JSON: " + llvm::toString(value.takeError()));
  return value;
}

namespace {

/// Measures IR from its tokens alone. Brackets nest, but so do the operators of an affine
/// expression, and aliases that name other aliases.
class IrMeter {
public:
  explicit IrMeter(StringRef text) : text(text), rest(text) {}

  Error run() {
    while (!rest.empty()) {
      if (readToken() > limits::kNesting)
        return refuseNesting(text, rest);
      if (defined && defined->bytes > limits::kTextBytes)
        return refuseSize("an alias that stands for " + Twine(defined->bytes) + " bytes");
    }
    return Error::success();
  }

private:
  struct Extent {
    int64_t depth = 0, bytes = 0;
  };

  /// Returns the depth that it reaches.
  int64_t readToken() {
    size_t before = rest.size();
    Extent alias;
    char next = rest.front();
    if (next == '"')
      skipString(rest);
    else if (rest.starts_with("//"))
      rest = rest.substr(rest.find_first_of("\r\n"));
    else if (next == '#' || next == '!')
      alias = readAlias();
    else if (llvm::isAlpha(next) || next == '%')
      readWord();
    else if (!rest.consume_front("->"))
      readPunctuation();
    if (defined) {
      defined->depth = std::max(defined->depth, depth + alias.depth);
      defined->bytes += int64_t(before - rest.size()) + alias.bytes;
    }
    return depth + alias.depth;
  }

  StringRef takeName(StringRef punctuation) {
    size_t length = rest.find_if_not(
        [&](char next) { return llvm::isAlnum(next) || punctuation.contains(next); }, 1);
    return std::exchange(rest, rest.substr(length)).take_front(length);
  }

  Extent readAlias() {
    StringRef name = takeName("_$.-");
    if (!opened.empty() || !rest.ltrim().starts_with("="))
      return aliases.lookup(name);
    defined = &aliases[name];
    depth = 0;
    return {};
  }

  void readWord() {
    StringRef word = takeName("_$.");
    if (word == "mod" || word == "floordiv" || word == "ceildiv")
      ++depth;
    // No expression holds a value, and no alias holds an op.
    if (word.starts_with("%")) {
      endExpression();
      defined = nullptr;
    }
  }

  void readPunctuation() {
    char next = rest.front();
    rest = rest.drop_front();
    if (StringRef("([{<").contains(next)) {
      opened.push_back(depth++);
    } else if (StringRef(")]}>").contains(next) && !opened.empty()) {
      depth = opened.pop_back_val();
    } else if (StringRef("+-*").contains(next)) {
      ++depth;
    } else if (next == ',') {
      endExpression();
    }
  }

  void endExpression() { depth = opened.empty() ? 0 : opened.back() + 1; }

  StringRef text, rest;
  int64_t depth = 0;
  /// The depth outside each open bracket.
  SmallVector<int64_t> opened;
  llvm::StringMap<Extent> aliases;
  /// The alias whose value is being read.
  Extent *defined = nullptr;
};

} // namespace

Error te::checkIrText(StringRef text) {
  if (std::ssize(text) > limits::kTextBytes)
    return refuseSize(Twine(text.size()) + " bytes");
  // Bytecode has no tokens.
  return text.starts_with("ML\xEFR") ? Error::success() : IrMeter(text).run();
}

static bool isControl(char next) { return llvm::isASCII(next) && !llvm::isPrint(next); }

bool te::isPrintable(StringRef text) {
  return llvm::json::isUTF8(text) && llvm::none_of(text, isControl);
}

std::string te::makePrintable(StringRef text) {
  bool isUtf8 = llvm::json::isUTF8(text);
  std::string printable;
  for (char next : text) {
    if (isUtf8 ? isControl(next) : !llvm::isPrint(next))
      printable += "\\" + llvm::toHex(StringRef(&next, 1));
    else
      printable += next;
  }
  return printable;
}

llvm::json::Value te::toJsonString(StringRef text) {
  return llvm::json::isUTF8(text) ? text.str() : llvm::json::fixUTF8(text);
}
