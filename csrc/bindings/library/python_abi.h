// What the entry uses of CPython's stable ABI: https://docs.python.org/3/c-api/stable.html
//
// Python.h is often not installed, and its macros would tie a build to one layout of objects.
#pragma once

#include <sys/types.h>

extern "C" {

struct PyObject;
struct PyThreadState;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags = 0x80;  // METH_FASTCALL
  const char* doc = nullptr;
};

extern PyObject _Py_NoneStruct, *PyExc_RuntimeError;

void Py_DecRef(PyObject*);
void Py_IncRef(PyObject*);
PyObject* Py_BuildValue(const char* format, ...);
int PyBytes_AsStringAndSize(PyObject*, char** bytes, ssize_t* size);
PyObject* PyBytes_FromStringAndSize(const char* bytes, ssize_t size);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
int PyCallable_Check(PyObject*);
PyObject* PyDict_GetItemWithError(PyObject*, PyObject* key);
int PyDict_SetItem(PyObject*, PyObject* key, PyObject* value);
PyObject* PyErr_Occurred();
void PyErr_SetString(PyObject* type, const char* message);
void PyEval_RestoreThread(PyThreadState*);
PyThreadState* PyEval_SaveThread();
double PyFloat_AsDouble(PyObject*);
PyObject* PyList_GetItem(PyObject*, ssize_t index);
ssize_t PyList_Size(PyObject*);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyLong_FromSize_t(size_t);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyObject_GetAttr(PyObject*, PyObject* name);
PyObject* PyObject_GetItem(PyObject*, PyObject* key);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t index);
PyObject* PyTuple_New(ssize_t size);
PyObject* PyTuple_Pack(ssize_t size, ...);
int PyTuple_SetItem(PyObject*, ssize_t index, PyObject* item);
ssize_t PyTuple_Size(PyObject*);
int PyType_IsSubtype(PyObject* type, PyObject* base);
PyObject* PyUnicode_InternFromString(const char*);
}
