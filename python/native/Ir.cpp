// The C API as plain functions, on which te_mlir.ir builds its classes. A handle is an integer, or
// None if it is null; te_mlir.ir alone sees handles, and sees to their lifetimes.

#include "lib/CAPI/Dialects.h"
#include "mlir-c/BuiltinAttributes.h"
#include "mlir-c/BuiltinTypes.h"
#include "mlir-c/Diagnostics.h"
#include "mlir-c/Pass.h"
#include "python/native/Module.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;

namespace nanobind::detail {

template <class Handle>
struct type_caster<Handle, enable_if_t<std::is_pointer_v<decltype(Handle::ptr)>>> {
  NB_TYPE_CASTER(Handle, const_name("int | None"))

  bool from_python(handle source, uint8_t flags, cleanup_list *cleanup) noexcept {
    make_caster<uintptr_t> address{};
    if (!source.is_none() && !address.from_python(source, flags, cleanup))
      return false;
    value.ptr = reinterpret_cast<void *>(address.value);
    return true;
  }

  static handle from_cpp(Handle source, rv_policy, cleanup_list *) noexcept {
    return source.ptr ? PyLong_FromSize_t(reinterpret_cast<uintptr_t>(source.ptr))
                      : none().release();
  }
};

template <>
struct type_caster<MlirStringRef> {
  NB_TYPE_CASTER(MlirStringRef, const_name("str"))

  bool from_python(handle source, uint8_t, cleanup_list *) noexcept {
    Py_ssize_t length = 0;
    const char *data = PyBytes_Check(source.ptr()) ? PyBytes_AsString(source.ptr())
                                                   : PyUnicode_AsUTF8AndSize(source.ptr(), &length);
    if (!data) {
      PyErr_Clear();
      return false;
    }
    value = {data, size_t(PyBytes_Check(source.ptr()) ? PyBytes_Size(source.ptr()) : length)};
    return true;
  }

  static handle from_cpp(MlirStringRef source, rv_policy, cleanup_list *) noexcept {
    return PyUnicode_DecodeUTF8(source.data, Py_ssize_t(source.length), "replace");
  }
};

} // namespace nanobind::detail

namespace {

using NamedAttributes = std::vector<std::pair<std::string, MlirAttribute>>;

void append(MlirStringRef part, void *text) {
  static_cast<std::string *>(text)->append(part.data, part.length);
}

template <class Handle, void (*Print)(Handle, MlirStringCallback, void *)>
std::string print(Handle handle) {
  std::string text;
  Print(handle, append, &text);
  return text;
}

std::vector<MlirNamedAttribute> nameAttributes(MlirContext context, const NamedAttributes &pairs) {
  std::vector<MlirNamedAttribute> named;
  named.reserve(pairs.size());
  for (const auto &[name, attribute] : pairs)
    named.push_back({mlirIdentifierGet(context, {name.data(), name.size()}), attribute});
  return named;
}

nb::tuple describe(MlirDiagnostic diagnostic) {
  nb::list notes;
  for (intptr_t index = 0; index < mlirDiagnosticGetNumNotes(diagnostic); ++index)
    notes.append(describe(mlirDiagnosticGetNote(diagnostic, index)));
  const std::string message = print<MlirDiagnostic, mlirDiagnosticPrint>(diagnostic);
  return nb::make_tuple(
      int(mlirDiagnosticGetSeverity(diagnostic)), mlirDiagnosticGetLocation(diagnostic),
      MlirStringRef{message.data(), message.size()}, notes, teDiagnosticGetRemarkKind(diagnostic));
}

/// A context that appends its diagnostics to `log`, which must outlive it.
MlirContext createContext(const nb::list &log) {
  const MlirContext context = teContextCreate();
  auto record = [](MlirDiagnostic diagnostic, void *list) {
    nb::borrow<nb::list>(static_cast<PyObject *>(list)).append(describe(diagnostic));
    return mlirLogicalResultSuccess();
  };
  mlirContextAttachDiagnosticHandler(context, record, log.ptr(), nullptr);
  return context;
}

MlirOperation createOperation(MlirStringRef name, MlirLocation location,
                              const std::vector<MlirType> &results,
                              const std::vector<MlirValue> &operands, const NamedAttributes &pairs,
                              size_t regionCount, bool infersTypes) {
  MlirOperationState state = mlirOperationStateGet(name, location);
  const std::vector attributes = nameAttributes(mlirLocationGetContext(location), pairs);
  std::vector<MlirRegion> regions;
  while (regions.size() < regionCount)
    regions.push_back(mlirRegionCreate());
  mlirOperationStateAddResults(&state, std::ssize(results), results.data());
  mlirOperationStateAddOperands(&state, std::ssize(operands), operands.data());
  mlirOperationStateAddAttributes(&state, std::ssize(attributes), attributes.data());
  mlirOperationStateAddOwnedRegions(&state, std::ssize(regions), regions.data());
  if (infersTypes)
    mlirOperationStateEnableResultTypeInference(&state);
  return mlirOperationCreate(&state);
}

std::string printOperation(MlirOperation operation, bool locations, bool generic) {
  const MlirOpPrintingFlags flags = mlirOpPrintingFlagsCreate();
  mlirOpPrintingFlagsEnableDebugInfo(flags, locations, /*prettyForm=*/false);
  if (generic)
    mlirOpPrintingFlagsPrintGenericOpForm(flags);
  std::string text;
  mlirOperationPrintWithFlags(operation, flags, append, &text);
  mlirOpPrintingFlagsDestroy(flags);
  return text;
}

nb::bytes writeBytecode(MlirOperation operation) {
  const std::string bytes = print<MlirOperation, mlirOperationWriteBytecode>(operation);
  return nb::bytes(bytes.data(), bytes.size());
}

/// Both raise ValueError for a pipeline that does not parse.
template <auto Parse>
void parsePipeline(MlirPassManager manager, MlirStringRef pipeline) {
  std::string error;
  if (mlirLogicalResultIsFailure(
          Parse(mlirPassManagerGetAsOpPassManager(manager), pipeline, append, &error)))
    throw nb::value_error(error.c_str());
}

template <class Element, auto Get>
MlirAttribute getArray(MlirContext context, const std::vector<Element> &elements) {
  return Get(context, std::ssize(elements), elements.data());
}

std::pair<MlirStringRef, MlirAttribute> unpack(MlirNamedAttribute named) {
  return {mlirIdentifierStr(named.name), named.attribute};
}

#define BIND(function) module.def(#function, &(function))

void bindTypes(nb::module_ &module) {
  BIND(mlirTypeParseGet);
  module.def("mlirTypePrint", &print<MlirType, mlirTypePrint>);
  BIND(mlirTypeIsAFloat);
  BIND(mlirFloatTypeGetWidth);
  BIND(mlirTypeIsAInteger);
  BIND(mlirIntegerTypeGetWidth);
  BIND(mlirTypeIsARankedTensor);
  module.def("mlirRankedTensorTypeGetChecked",
             [](MlirLocation location, const std::vector<int64_t> &shape, MlirType element,
                const std::vector<MlirAttribute> &encoding) {
               return mlirRankedTensorTypeGetChecked(location, std::ssize(shape), shape.data(),
                                                     element, encoding.at(0));
             });
  BIND(mlirRankedTensorTypeGetEncoding);
  BIND(mlirShapedTypeGetDynamicSize);
  BIND(mlirShapedTypeGetRank);
  BIND(mlirShapedTypeGetDimSize);
  BIND(mlirShapedTypeGetElementType);
  BIND(mlirTypeIsAFunction);
  module.def("mlirFunctionTypeGet", [](MlirContext context, const std::vector<MlirType> &inputs,
                                       const std::vector<MlirType> &results) {
    return mlirFunctionTypeGet(context, std::ssize(inputs), inputs.data(), std::ssize(results),
                               results.data());
  });
  BIND(mlirFunctionTypeGetNumInputs);
  BIND(mlirFunctionTypeGetInput);
  BIND(mlirFunctionTypeGetNumResults);
  BIND(mlirFunctionTypeGetResult);
  BIND(teTypeIsAQuantized);
  BIND(teQuantizedTypeGetCodes);
  BIND(teQuantizedTypeGetDirection);
  BIND(teQuantizedTypeGetBlockRank);
  BIND(teQuantizedTypeGetBlockSize);
  BIND(teQuantizedTypeGetScaleType);
}

void bindAttributes(nb::module_ &module) {
  BIND(mlirAttributeParseGet);
  module.def("mlirAttributePrint", &print<MlirAttribute, mlirAttributePrint>);
  BIND(mlirAttributeGetType);
  BIND(mlirAttributeIsAUnit);
  BIND(mlirAttributeIsABool);
  BIND(mlirBoolAttrGetValue);
  BIND(mlirAttributeIsAInteger);
  BIND(mlirIntegerAttrGetValueInt);
  BIND(mlirAttributeIsAFloat);
  BIND(mlirFloatAttrDoubleGetChecked);
  BIND(mlirFloatAttrGetValueDouble);
  BIND(mlirAttributeIsAString);
  BIND(mlirStringAttrGet);
  BIND(mlirStringAttrGetValue);
  BIND(mlirAttributeIsAFlatSymbolRef);
  BIND(mlirFlatSymbolRefAttrGet);
  BIND(mlirFlatSymbolRefAttrGetValue);
  BIND(mlirAttributeIsAType);
  BIND(mlirTypeAttrGet);
  BIND(mlirTypeAttrGetValue);
  BIND(mlirAttributeIsAArray);
  module.def("mlirArrayAttrGet", &getArray<MlirAttribute, mlirArrayAttrGet>);
  BIND(mlirArrayAttrGetNumElements);
  BIND(mlirArrayAttrGetElement);
  BIND(mlirAttributeIsADictionary);
  module.def("mlirDictionaryAttrGet", [](MlirContext context, const NamedAttributes &pairs) {
    return getArray<MlirNamedAttribute, mlirDictionaryAttrGet>(context,
                                                               nameAttributes(context, pairs));
  });
  BIND(mlirDictionaryAttrGetNumElements);
  module.def("mlirDictionaryAttrGetElement", [](MlirAttribute dictionary, intptr_t index) {
    return unpack(mlirDictionaryAttrGetElement(dictionary, index));
  });
  BIND(mlirDenseArrayGetNumElements);
  BIND(mlirAttributeIsADenseI32Array);
  module.def("mlirDenseI32ArrayGet", &getArray<int32_t, mlirDenseI32ArrayGet>);
  BIND(mlirDenseI32ArrayGetElement);
  BIND(mlirAttributeIsADenseI64Array);
  module.def("mlirDenseI64ArrayGet", &getArray<int64_t, mlirDenseI64ArrayGet>);
  BIND(mlirDenseI64ArrayGetElement);
  BIND(mlirAttributeIsADenseF32Array);
  module.def("mlirDenseF32ArrayGet", &getArray<float, mlirDenseF32ArrayGet>);
  BIND(mlirDenseF32ArrayGetElement);
  BIND(teAttributeIsADims);
  BIND(teDimsAttrGetNumDims);
  BIND(teDimsAttrGetName);
  BIND(teDimsAttrGetBound);
  BIND(teAttributeIsARecipe);
  BIND(teRecipeAttrGetKind);
  BIND(teAttributeIsAAttention);
}

void bindOperations(nb::module_ &module) {
  BIND(mlirModuleCreateEmpty);
  BIND(mlirModuleCreateParse);
  BIND(mlirModuleGetOperation);
  module.def("mlirOperationCreate", &createOperation);
  BIND(mlirOperationDestroy);
  BIND(mlirOperationVerify);
  module.def("mlirOperationPrint", &printOperation);
  module.def("mlirOperationWriteBytecode", &writeBytecode);
  BIND(mlirIdentifierStr);
  BIND(mlirOperationGetName);
  BIND(mlirOperationGetLocation);
  BIND(mlirOperationGetBlock);
  BIND(mlirOperationGetNextInBlock);
  BIND(mlirOperationGetNumOperands);
  BIND(mlirOperationGetOperand);
  BIND(mlirOperationGetNumResults);
  BIND(mlirOperationGetResult);
  BIND(mlirOperationGetNumRegions);
  BIND(mlirOperationGetRegion);
  BIND(mlirOperationGetNumAttributes);
  module.def("mlirOperationGetAttribute", [](MlirOperation operation, intptr_t index) {
    return unpack(mlirOperationGetAttribute(operation, index));
  });
  BIND(mlirOperationSetAttributeByName);
  BIND(mlirOperationRemoveAttributeByName);
  BIND(mlirRegionGetFirstBlock);
  module.def("appendBlock", [](MlirRegion region) {
    const MlirBlock block = mlirBlockCreate(0, nullptr, nullptr);
    mlirRegionAppendOwnedBlock(region, block);
    return block;
  });
  BIND(mlirBlockGetNextInRegion);
  BIND(mlirBlockGetParentOperation);
  BIND(mlirBlockGetFirstOperation);
  BIND(mlirBlockGetTerminator);
  BIND(mlirBlockAddArgument);
  BIND(mlirBlockGetNumArguments);
  BIND(mlirBlockGetArgument);
  BIND(mlirBlockAppendOwnedOperation);
  BIND(mlirBlockInsertOwnedOperationBefore);
  module.def("mlirValuePrint", &print<MlirValue, mlirValuePrint>);
  BIND(mlirValueGetType);
  BIND(mlirValueIsAOpResult);
  BIND(mlirValueReplaceAllUsesOfWith);
  BIND(mlirOpResultGetOwner);
  BIND(mlirOpResultGetResultNumber);
  BIND(mlirBlockArgumentGetOwner);
  BIND(mlirBlockArgumentGetArgNumber);
}

void bindPasses(nb::module_ &module) {
  teRegisterAllPasses();
  BIND(mlirPassManagerCreateOnOperation);
  BIND(mlirPassManagerDestroy);
  BIND(mlirPassManagerEnableVerifier);
  module.def("mlirParsePassPipeline", &parsePipeline<mlirParsePassPipeline>);
  module.def("mlirOpPassManagerAddPipeline", &parsePipeline<mlirOpPassManagerAddPipeline>);
  module.def("mlirPrintPassPipeline", [](MlirPassManager manager) {
    return print<MlirOpPassManager, mlirPrintPassPipeline>(
        mlirPassManagerGetAsOpPassManager(manager));
  });
  module.def("mlirPassManagerRunOnOp", [](MlirPassManager manager, MlirOperation operation) {
    return mlirLogicalResultIsSuccess(mlirPassManagerRunOnOp(manager, operation));
  });
}

} // namespace

void te::python::bindIr(nb::module_ &module) {
  module.def("teContextCreate", &createContext);
  BIND(mlirContextDestroy);
  BIND(mlirContextIsRegisteredOperation);
  BIND(mlirLocationUnknownGet);
  BIND(mlirLocationFileLineColGet);
  BIND(mlirLocationNameGet);
  module.def("mlirLocationPrint", &print<MlirLocation, mlirLocationPrint>);
  bindTypes(module);
  bindAttributes(module);
  bindOperations(module);
  bindPasses(module);
}
