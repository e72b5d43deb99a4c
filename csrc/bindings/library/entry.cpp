// The steps that every call takes, which would be slow in Python. The library's entry.py says what
// each takes and returns. One build serves every GPU, and every version of Python and of torch.

#include "bindings/library/tensors.h"
#include "host/interface.h"

namespace nvfp4 {
namespace {

PyObject* traits(PyObject* const* arguments) {
  Writer out;
  const Places places(arguments[0], out);
  return out.finish().release();
}

PyObject* empty(PyObject* const* arguments) { return allocate(arguments[0], arguments[1]).object; }

// The fields of entry.py's Kind and Filling.
enum KindField { kOutputs, kAddresses, kValues, kEnd, kLaunch, kFilling };
enum FillingField { kSpans, kRefuse, kMarkChanged };

void prepare_to_fill(PyObject* filling, const Places& places) {
  const std::string_view all = bytes_of(item(filling, kSpans));
  const auto* spans = reinterpret_cast<const int64_t*>(all.data());
  const auto out = reinterpret_cast<intptr_t>(places.last().address);
  const size_t inputs = all.size() / sizeof *spans - 1;
  for (size_t i = 0; i < inputs && spans[inputs]; ++i) {
    const intptr_t ahead = reinterpret_cast<intptr_t>(places[i].address) - out;
    if (spans[i] && -spans[i] < ahead && ahead < spans[inputs]) {
      invoke(item(filling, kRefuse), owned(PyLong_FromSize_t(i)).get());
    }
  }
  invoke(item(filling, kMarkChanged), places.last().object);
}

void launch(PyObject* kind, const Places& places) {
  const std::string_view addresses = bytes_of(item(kind, kAddresses));
  const Owned tensors = owned(PyTuple_New(addresses.size()));
  Writer out;
  for (size_t i = 0; i < addresses.size(); ++i) {
    const Place place = places[addresses[i]];
    require(place.address || place.object == &_Py_NoneStruct || is_tensor(place.object),
            "the entry needs a tensor or None for each address");
    out.add(&place.address);
    PyTuple_SetItem(tensors.get(), i, new_reference(place.object));
  }
  for (const uint8_t i : bytes_of(item(kind, kValues))) {
    const double value = i == kAbsent ? 1 : checked(PyFloat_AsDouble(places[i].object), -1.0);
    out.add(&value);
  }
  const std::string_view end = bytes_of(item(kind, kEnd));
  out.add(end.data(), end.size());
  invoke(item(kind, kLaunch), out.finish().get(), tensors.get());
}

PyObject* make_call(PyObject* kind, Places& places) {
  if (PyObject* const filling = item(kind, kFilling); filling != &_Py_NoneStruct) {
    prepare_to_fill(filling, places);
    launch(kind, places);
    return new_reference(places.last().object);
  }
  PyObject* const wanted = item(kind, kOutputs);
  const ssize_t count = length(wanted);
  Owned outputs = owned(PyTuple_New(count));
  for (ssize_t i = 0; i < count; ++i) {
    const Place made = allocate(item(item(wanted, i), 0), item(item(wanted, i), 1));
    PyTuple_SetItem(outputs.get(), i, made.object);
    places.add(made);
  }
  launch(kind, places);
  return count == 1 ? new_reference(places.last().object) : outputs.release();
}

PyObject* call(PyObject* const* arguments) {
  PyObject *const kinds = arguments[0], *const work_out = arguments[1], *const given = arguments[3];
  Writer traits;
  Places places = [&] {
    try {
      return Places(given, traits);
    } catch (const std::exception&) {
      invoke(work_out, given);  // It can say which tensor is sparse or nested, and so unreadable.
      throw;
    }
  }();
  const Owned options = owned(PyObject_GetItem(given, arguments[2]));
  const Owned key = owned(PyTuple_Pack(3, work_out, traits.finish().get(), options.get()));
  PyObject* const known = checked(PyDict_GetItemWithError(kinds, key.get()));
  const Owned kind = known ? Owned(new_reference(known)) : invoke(work_out, given);
  if (!known) checked(PyDict_SetItem(kinds, key.get(), kind.get()), -1);
  return PyCallable_Check(kind.get()) ? invoke(kind.get(), given).release()
                                      : make_call(kind.get(), places);
}

PyObject* enqueue(PyObject* const* arguments) {
  const auto run = reinterpret_cast<decltype(&nvfp4_run)>(checked(PyLong_AsVoidPtr(arguments[0])));
  PyObject *const decided = arguments[1], *const packed = arguments[3];
  if (!checked<ssize_t>(PyList_Size(decided), -1)) invoke(arguments[2], packed);
  PyObject* const first = checked(PyList_GetItem(decided, 0));
  const auto decision = read<Nvfp4Decision>(item(first, 0));
  const Owned scratch = decision.workspace_bytes ? invoke(item(first, 1)) : nullptr;
  void* const workspace = scratch ? address_of(scratch.get()) : nullptr;
  const void* call = bytes_of(packed).data();

  torch::Handle guard;
  torch::create_guard(decision.device, &guard);
  const torch::OwnedGuard restores_the_device(guard);
  cudaStream_t stream;
  torch::get_stream(decision.device, &stream);

  PyThreadState* const thread = PyEval_SaveThread();  // A launch waits if the GPU's queue is full.
  const char* const message = run(call, &decision, workspace, stream);
  PyEval_RestoreThread(thread);
  if (message) throw std::runtime_error(message);
  return new_reference(&_Py_NoneStruct);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] PyObject* nvfp4_entry(PyObject* torch_tensor) {
  tensor_type = torch_tensor;
  return Py_BuildValue("NNNN", for_python<traits, 1>("traits"), for_python<empty, 2>("empty"),
                       for_python<call, 4>("call"), for_python<enqueue, 5>("enqueue"));
}

}  // namespace nvfp4
