// Stands in for torch/csrc/stable/c/shim.h, so that a family's CPU library builds with no torch,
// for any architecture. server.cpp defines what is only declared here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

struct StandaloneTensor {
  int32_t dtype;
  bool contiguous;
  std::vector<int64_t> sizes, strides;
  void* data;
};

using AOTITorchError = int32_t;
using AtenTensorHandle = StandaloneTensor*;
using StableIValue = uint64_t;
using StableListHandle = std::vector<int64_t>*;
using TorchLibraryHandle = void*;
using DeviceGuardHandle = void*;
using BoxedKernel = void (*)(StableIValue*, uint64_t, uint64_t);
constexpr AOTITorchError AOTI_TORCH_SUCCESS = 0;

inline void aoti_torch_check(bool, const char*, const char*, uint32_t, const char* message) {
  throw std::invalid_argument(message);
}

// In the order of DTYPES in __init__.py.
inline int32_t aoti_torch_dtype_float64() { return 0; }
inline int32_t aoti_torch_dtype_float32() { return 1; }
inline int32_t aoti_torch_dtype_float16() { return 2; }
inline int32_t aoti_torch_dtype_bfloat16() { return 3; }
inline int32_t aoti_torch_dtype_int64() { return 4; }
inline int32_t aoti_torch_dtype_int32() { return 5; }
inline int32_t aoti_torch_dtype_int8() { return 6; }
inline int32_t aoti_torch_dtype_uint8() { return 7; }
inline int32_t aoti_torch_dtype_bool() { return 8; }
inline size_t aoti_torch_dtype_element_size(int32_t dtype) { return "\10\4\2\2\10\4\1\1\1"[dtype]; }
inline int32_t aoti_torch_device_type_cpu() { return 0; }

template <class T, class U>
AOTITorchError answer(T* to, U value) {
  *to = value;
  return AOTI_TORCH_SUCCESS;
}

inline int aoti_torch_get_dim(AtenTensorHandle t, int64_t* to) {
  return answer(to, t->sizes.size());
}
inline int aoti_torch_get_dtype(AtenTensorHandle t, int32_t* to) { return answer(to, t->dtype); }
inline int aoti_torch_get_device_type(AtenTensorHandle, int32_t* to) { return answer(to, 0); }
inline int aoti_torch_get_device_index(AtenTensorHandle, int32_t* to) { return answer(to, -1); }
inline int aoti_torch_get_data_ptr(AtenTensorHandle t, void** to) { return answer(to, t->data); }
inline int aoti_torch_is_contiguous(AtenTensorHandle t, bool* to) {
  return answer(to, t->contiguous);
}

inline int aoti_torch_get_numel(AtenTensorHandle t, int64_t* to) {
  int64_t count = 1;
  for (int64_t size : t->sizes) count *= size;
  return answer(to, count);
}
inline int aoti_torch_get_size(AtenTensorHandle t, int64_t axis, int64_t* to) {
  return answer(to, t->sizes.at(axis < 0 ? axis + t->sizes.size() : axis));
}
inline int aoti_torch_get_stride(AtenTensorHandle t, int64_t axis, int64_t* to) {
  return answer(to, t->strides.at(axis < 0 ? axis + t->sizes.size() : axis));
}
inline void aoti_torch_delete_tensor_object(AtenTensorHandle t) { delete t; }
inline void aoti_torch_delete_device_guard(DeviceGuardHandle) {}

inline int torch_list_size(StableListHandle list, size_t* to) { return answer(to, list->size()); }
inline int torch_list_get_item(StableListHandle list, size_t n, StableIValue* to) {
  return answer(to, list->at(n));
}
inline void torch_delete_list(StableListHandle list) { delete list; }
inline int torch_new_list_reserve_size(size_t, StableListHandle* to) {
  return answer(to, new std::vector<int64_t>);
}
inline int torch_list_push_back(StableListHandle list, StableIValue item) {
  list->push_back(item);
  return AOTI_TORCH_SUCCESS;
}

template <class... Ignored>
int aoti_torch_library_init_fragment(Ignored...) {
  return AOTI_TORCH_SUCCESS;
}
template <class... Ignored>
int aoti_torch_library_init_impl(Ignored...) {
  return AOTI_TORCH_SUCCESS;
}
inline int aoti_torch_library_def(TorchLibraryHandle, const char*) { return AOTI_TORCH_SUCCESS; }

int torch_library_impl(TorchLibraryHandle, const char* name, BoxedKernel, uint64_t);
int aoti_torch_empty_strided(int64_t axes, const int64_t* sizes, const int64_t* strides,
                             int32_t dtype, int32_t, int32_t, AtenTensorHandle* to);
int torch_get_num_threads(uint32_t* count);
int torch_parallel_for(int64_t begin, int64_t end, int64_t grain,
                       void (*body)(int64_t, int64_t, void*), void* data);
