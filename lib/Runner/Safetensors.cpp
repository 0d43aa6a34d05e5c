#include "te/Runner/Safetensors.h"

#include "Errors.h"
#include "te/Support/ModelFiles.h"
#include "te/Support/Text.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;
namespace json = llvm::json;

/// In the order of DataType. Files hold 4-bit codes as U8.
constexpr std::array<StringLiteral, 10> kTypeNames = {"F32", "F16", "BF16", "F8_E4M3", "F8_E5M2",
                                                      "I32", "I64", "U8",   "F8_E8M0", "BOOL"};

/// The header follows its length, a little-endian integer of this size.
constexpr size_t kLengthBytes = 8;

/// Whether the product of the sizes that are not zero leaves room for an element's width.
static bool isCountable(ArrayRef<int64_t> shape) {
  int64_t product = sizeof(int64_t);
  return llvm::all_of(shape, [&](int64_t size) {
    return size >= 0 && !llvm::MulOverflow(product, std::max<int64_t>(size, 1), product);
  });
}

llvm::Expected<SafetensorsFile> SafetensorsFile::open(StringRef path) {
  auto buffer =
      llvm::MemoryBuffer::getFile(path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  if (!buffer)
    return fail("cannot read {0}: {1}", path, buffer.getError().message());
  if (llvm::Error error = refuseForeignFile(path, (*buffer)->getBuffer()))
    return error;
  return parse(std::move(*buffer));
}

llvm::Expected<SafetensorsFile> SafetensorsFile::parse(std::unique_ptr<llvm::MemoryBuffer> buffer) {
  SafetensorsFile file;
  file.buffer = std::move(buffer);
  auto refuse = [&](const Twine &reason) {
    return fail("{0} is not a valid safetensors file: {1}", file.getPath(), reason.str());
  };

  StringRef bytes = file.buffer->getBuffer();
  if (bytes.size() < kLengthBytes ||
      llvm::support::endian::read64le(bytes.data()) > bytes.size() - kLengthBytes)
    return refuse("it ends before its header does");
  StringRef text = bytes.substr(kLengthBytes, llvm::support::endian::read64le(bytes.data()));
  StringRef data = bytes.drop_front(kLengthBytes + text.size());
  llvm::Expected<json::Value> header = parseJson(text);
  if (!header)
    return refuse("its header " + llvm::toString(header.takeError()));
  if (!header->getAsObject())
    return refuse("its header is not a JSON object");

  for (const auto &[key, value] : *header->getAsObject()) {
    std::string name = key.str();
    if (name == kMetadataKey) {
      if (const json::Object *texts = value.getAsObject())
        file.metadata = *texts;
      continue;
    }
    std::string type;
    std::vector<int64_t> shape;
    std::vector<int64_t> range;
    json::Path::Root root;
    json::ObjectMapper fields(value, root);
    if (!fields || !fields.map("dtype", type) || !fields.map("shape", shape) ||
        !fields.map("data_offsets", range) || range.size() != 2 || !isCountable(shape))
      return refuse("'" + name + "' lacks a proper dtype, shape or data_offsets");
    if (range[0] < 0 || range[0] > range[1] || uint64_t(range[1]) > data.size())
      return refuse("the data of '" + name + "' lies outside the file");
    file.entries[name] = {type, Extents(shape.begin(), shape.end()),
                          data.slice(range[0], range[1])};
  }
  return file;
}

llvm::Expected<Tensor> SafetensorsFile::read(StringRef name) const {
  auto found = entries.find(name);
  if (found == entries.end())
    return fail("{0} has no tensor '{1}'", getPath(), name);
  const Entry &entry = found->second;
  const auto *typeName = llvm::find(kTypeNames, entry.type);
  if (typeName == kTypeNames.end())
    return fail("'{0}' in {1} has the type {2}; the supported types are {3}", name, getPath(),
                entry.type, llvm::join(kTypeNames, ", "));
  auto type = DataType(typeName - kTypeNames.begin());
  size_t expected = getElementCount(entry.shape) * getByteWidth(type);
  if (entry.data.size() != expected)
    return fail("'{0}' in {1} has {2} bytes, but {3} takes {4}", name, getPath(), entry.data.size(),
                describe(type, entry.shape), expected);
  const auto *first = reinterpret_cast<const std::byte *>(entry.data.data());
  return Tensor(type, entry.shape, Bytes(first, first + expected));
}

void runner::writeSafetensors(raw_ostream &os, const TensorMap &tensors, json::Object metadata) {
  // The widest types go first, which aligns every tensor.
  auto ordered = llvm::to_vector(llvm::make_pointer_range(tensors));
  auto getRank = [](const auto *entry) {
    return std::pair(-getByteWidth(entry->second.getType()), StringRef(entry->first));
  };
  llvm::sort(ordered,
             [&](const auto *lhs, const auto *rhs) { return getRank(lhs) < getRank(rhs); });

  json::Object header;
  if (!metadata.empty())
    header[kMetadataKey] = std::move(metadata);
  size_t offset = 0;
  for (const auto &[name, tensor] : llvm::make_pointee_range(ordered)) {
    size_t end = offset + tensor.getBytes().size();
    header[name] = json::Object{{"dtype", kTypeNames[size_t(tensor.getType())]},
                                {"shape", json::Array(tensor.getShape())},
                                {"data_offsets", json::Array{offset, end}}};
    offset = end;
  }

  std::string start(kLengthBytes, '\0');
  llvm::raw_string_ostream(start) << json::Value(std::move(header));
  start.resize(llvm::alignTo(start.size(), sizeof(int64_t)), ' ');
  llvm::support::endian::write64le(start.data(), start.size() - kLengthBytes);
  os.reserveExtraSpace(start.size() + offset);
  os << start;
  for (const auto &[name, tensor] : llvm::make_pointee_range(ordered))
    os.write(reinterpret_cast<const char *>(tensor.getBytes().data()), tensor.getBytes().size());
}

std::string runner::serializeSafetensors(const TensorMap &tensors) {
  std::string file;
  llvm::raw_string_ostream stream(file);
  writeSafetensors(stream, tensors);
  return file;
}
