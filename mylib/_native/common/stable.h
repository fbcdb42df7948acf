// Tensors and kernel registration over the C functions of libtorch's stable ABI. torch's own C++
// wrappers for them would add two seconds to the build of every library.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common/base.h"

namespace mylib {

inline void check_torch(AOTITorchError status) {
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error("a call from mylib into torch failed");
}

// A view of a tensor argument, valid for the length of a kernel's call.
class Tensor {
 public:
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {}

  int64_t dim() const { return ask(aoti_torch_get_dim); }
  int64_t numel() const { return ask(aoti_torch_get_numel); }
  int64_t size(int64_t axis) const { return ask(aoti_torch_get_size, axis); }
  int64_t stride(int64_t axis) const { return ask(aoti_torch_get_stride, axis); }
  int64_t element_size() const { return aoti_torch_dtype_element_size(scalar_type()); }
  int32_t scalar_type() const { return ask(aoti_torch_get_dtype); }
  int32_t device_type() const { return ask(aoti_torch_get_device_type); }
  int32_t device_index() const { return ask(aoti_torch_get_device_index); }
  bool is_contiguous() const { return ask(aoti_torch_is_contiguous); }
  void* data_ptr() const { return ask(aoti_torch_get_data_ptr); }
  AtenTensorHandle handle() const { return handle_; }

 private:
  template <class T>
  T ask(AOTITorchError (*getter)(AtenTensorHandle, T*)) const {
    T answer;
    check_torch(getter(handle_, &answer));
    return answer;
  }

  int64_t ask(AOTITorchError (*getter)(AtenTensorHandle, int64_t, int64_t*), int64_t axis) const {
    int64_t answer;
    check_torch(getter(handle_, axis, &answer));
    return answer;
  }

  AtenTensorHandle handle_;
};

// A list of tensors that a kernel owns: one that it was given, or one that it will return.
class Tensors {
 public:
  Tensors() = default;
  Tensors(Tensors&&) = default;
  ~Tensors() {
    for (const Tensor& tensor : list_) aoti_torch_delete_tensor_object(tensor.handle());
  }

  explicit Tensors(StableListHandle list) {
    size_t size = 0;
    check_torch(torch_list_size(list, &size));
    list_.reserve(size);
    for (StableIValue slot; list_.size() < size;) {
      check_torch(torch_list_get_item(list, list_.size(), &slot));
      list_.emplace_back(bit_cast<AtenTensorHandle>(slot));
    }
    torch_delete_list(list);
  }

  int64_t size() const { return list_.size(); }
  const Tensor& operator[](int64_t n) const { return list_[n]; }

  // Appends an uninitialised float32 tensor on the CPU.
  Tensor add(int64_t axes, const int64_t* sizes, const int64_t* strides) {
    AtenTensorHandle handle;
    list_.reserve(list_.size() / 4 * 4 + 4);
    check_torch(aoti_torch_empty_strided(axes, sizes, strides, aoti_torch_dtype_float32(),
                                         aoti_torch_device_type_cpu(), 0, &handle));
    return list_.emplace_back(handle);
  }

  StableListHandle release() {
    StableListHandle list;
    check_torch(torch_new_list_reserve_size(list_.size(), &list));
    for (const Tensor& tensor : std::exchange(list_, {})) {
      check_torch(torch_list_push_back(list, bit_cast<StableIValue>(tensor.handle())));
    }
    return list;
  }

 private:
  std::vector<Tensor> list_;
};

namespace stable {

// One argument taken from the stack. The kernel owns tensors and lists, and must free them.
template <class T>
struct Argument {
  static_assert(std::is_arithmetic_v<T>, "kernels take tensors, numbers and lists of either");
  explicit Argument(StableIValue slot) { memcpy(&value, &slot, sizeof(T)); }
  T value;
};

template <>
struct Argument<Tensor> {
  explicit Argument(StableIValue slot) : handle(bit_cast<AtenTensorHandle>(slot)), value(handle) {}
  Argument(const Argument&) = delete;
  ~Argument() { aoti_torch_delete_tensor_object(handle); }
  AtenTensorHandle handle;
  Tensor value;
};

template <>
struct Argument<Tensors> {
  explicit Argument(StableIValue slot) : value(bit_cast<StableListHandle>(slot)) {}
  Tensors value;
};

template <class T>
struct Argument<std::optional<T>> {
  explicit Argument(StableIValue slot) {
    if (const StableIValue* present = bit_cast<StableIValue*>(slot)) {
      value = inner.emplace(*present).value;
      delete present;
    }
  }
  std::optional<Argument<T>> inner;
  std::optional<T> value;
};

template <>
struct Argument<std::vector<int64_t>> {
  explicit Argument(StableIValue slot) {
    const auto list = bit_cast<StableListHandle>(slot);
    size_t size = 0;
    check_torch(torch_list_size(list, &size));
    value = std::vector<int64_t>(size);
    for (size_t n = 0; n < size; ++n) {
      check_torch(torch_list_get_item(list, n, &slot));
      value[n] = static_cast<int64_t>(slot);
    }
    torch_delete_list(list);
  }
  std::vector<int64_t> value;
};

template <class Result, class... Parameters, size_t... kIndex>
void call(Result (*kernel)(Parameters...), StableIValue* stack, std::index_sequence<kIndex...>) {
  if constexpr (std::is_void_v<Result>) {
    kernel(Argument<std::decay_t<Parameters>>(stack[kIndex]).value...);
  } else if constexpr (std::is_same_v<Result, Tensors>) {
    stack[0] = bit_cast<StableIValue>(
        kernel(Argument<std::decay_t<Parameters>>(stack[kIndex]).value...).release());
  } else {
    stack[0] = int64_t{kernel(Argument<std::decay_t<Parameters>>(stack[kIndex]).value...)};
  }
}

template <class Result, class... Parameters>
constexpr auto indices(Result (*)(Parameters...)) {
  return std::index_sequence_for<Parameters...>{};
}

using Message = char[2048];

MYLIB_NOINLINE inline void describe_exception(Message& message) noexcept {
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    snprintf(message, sizeof(Message), "ValueError: %s", error.what());
  } catch (const std::bad_alloc&) {
    snprintf(message, sizeof(Message), "MemoryError: a mylib kernel is out of memory");
  } catch (const std::exception& error) {
    snprintf(message, sizeof(Message), "%s", error.what());
  }
}

template <auto kKernel>
MYLIB_NOINLINE bool attempt(StableIValue* stack, Message& message) noexcept {
  try {
    call(kKernel, stack, indices(kKernel));
    return true;
  } catch (const std::exception&) {
    describe_exception(message);
    return false;
  }
}

// torch cannot catch what another C++ runtime throws. So no exception leaves a library: torch
// throws, through a frame with nothing to destroy, and the loader reads the type from the message.
template <auto kKernel>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  Message message;
  if (!attempt<kKernel>(stack, message)) aoti_torch_check(false, "mylib", "", 0, message);
}

}  // namespace stable

// Registers kernels for the life of the process. A kernel returns nothing, an int or Tensors.
class KernelList {
 public:
  KernelList(const char* space, const char* dispatch_key) {
    check_torch(aoti_torch_library_init_fragment(space, __FILE__, __LINE__, &schemas_));
    check_torch(aoti_torch_library_init_impl(space, dispatch_key, __FILE__, __LINE__, &kernels_));
  }

  void add(void (*boxed)(StableIValue*, uint64_t, uint64_t), const std::string& schema) {
    const std::string name = schema.substr(0, schema.find('('));
    check_torch(aoti_torch_library_def(schemas_, schema.c_str()));
    check_torch(torch_library_impl(kernels_, name.c_str(), boxed, TORCH_TARGET_VERSION));
  }

 private:
  TorchLibraryHandle schemas_, kernels_;
};

}  // namespace mylib

#define TORCH_BOX(kernel) (&mylib::stable::boxed<kernel>)
