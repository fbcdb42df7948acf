// The torch side of a library, through the stable ABI. Only a family's bind.cpp includes it.
//
// Python allocates the outputs and passes them in. The same binding is compiled once for each
// device, and registers its kernels as torch.ops.mylib_cpu.* or torch.ops.mylib_cuda.*.
#pragma once

#include <initializer_list>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common/stable.h"

// The tests' CUDA simulator defines both, to run CUDA kernels on CPU tensors.
#ifndef MYLIB_NAMESPACE
#ifdef MYLIB_CUDA
#define MYLIB_NAMESPACE mylib_cuda
#define MYLIB_DISPATCH_KEY CUDA
#define MYLIB_ON_GPU
#else
#define MYLIB_NAMESPACE mylib_cpu
#define MYLIB_DISPATCH_KEY CPU
#endif
#endif

namespace mylib {

int thread_count() {
  uint32_t count = 1;
  check_torch(torch_get_num_threads(&count));
  return static_cast<int>(count);
}

void run_in_threads(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                    void* data) {
  check_torch(torch_parallel_for(0, count, grain, body, data));
}

void* current_stream() {
  void* stream = nullptr;
#ifdef MYLIB_ON_GPU
  int32_t device = 0;
  check_torch(aoti_torch_get_current_device_index(&device));
  check_torch(aoti_torch_get_current_cuda_stream(device, &stream));
#endif
  return stream;
}

// Raises ValueError in Python.
[[noreturn]] MYLIB_NOINLINE inline void refuse(const char* subject, const char* fault) {
  throw std::invalid_argument(std::string(subject) + " " + fault);
}

inline void require(bool condition, const char* subject, const char* fault) {
  if (!condition) refuse(subject, fault);
}

MYLIB_NOINLINE inline DType dtype_of(const Tensor& tensor) {
  static const int32_t kInOrder[] = {
      aoti_torch_dtype_float64(),  aoti_torch_dtype_float32(), aoti_torch_dtype_float16(),
      aoti_torch_dtype_bfloat16(), aoti_torch_dtype_int64(),   aoti_torch_dtype_int32(),
      aoti_torch_dtype_int8(),     aoti_torch_dtype_uint8(),   aoti_torch_dtype_bool()};
  const int32_t type = tensor.scalar_type();
  for (const int32_t& known : kInOrder) {
    if (known == type) return static_cast<DType>(&known - kInOrder);
  }
  refuse("a tensor", "has a dtype that no kernel supports");
}

inline DType float_dtype_of(const Tensor& tensor, const char* name) {
  const DType dtype = dtype_of(tensor);
  require(dtype <= DType::kBFloat16, name, "must be floating point");
  return dtype;
}

inline DType acc_dtype(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

// One call of a kernel. It selects the first tensor's device, and gives out a pointer only to
// a tensor of the dtype and size that the kernel expects, which keeps raw calls memory-safe.
class Call {
 public:
  using Shape = std::initializer_list<int64_t>;

  explicit Call(const Tensor& first) : device_(first.device_index()) {
#ifdef MYLIB_ON_GPU
    check_torch(aoti_torch_create_device_guard(device_, &guard_));
#endif
  }

  Call(const Call&) = delete;

  ~Call() {
    if (guard_) aoti_torch_delete_device_guard(guard_);
  }

  // The tensor must be contiguous, with as many elements as `shape` has.
  const void* input(const Tensor& tensor, const char* name, DType dtype, Shape shape) const {
    require(tensor.is_contiguous(), name, "must be contiguous");
    return checked(tensor, name, dtype, shape);
  }

  void* output(const Tensor& tensor, const char* name, DType dtype, Shape shape) const {
    return prepared(tensor, input(tensor, name, dtype, shape));
  }

  // For element-wise kernels: the tensor may be any permutation of a contiguous one.
  const void* dense_input(const Tensor& tensor, const char* name, DType dtype, Shape shape) const {
    require(tensor.is_contiguous() || is_dense(tensor), name, "must be dense");
    return checked(tensor, name, dtype, shape);
  }

  void* dense_output(const Tensor& tensor, const char* name, DType dtype, Shape shape) const {
    return prepared(tensor, dense_input(tensor, name, dtype, shape));
  }

 private:
  MYLIB_NOINLINE const void* checked(const Tensor& tensor, const char* name, DType dtype,
                                     Shape shape) const {
#ifdef MYLIB_ON_GPU
    const bool here =
        tensor.device_type() == aoti_torch_device_type_cuda() && tensor.device_index() == device_;
#else
    const bool here = tensor.device_type() == aoti_torch_device_type_cpu();
#endif
    require(here, name, "is on another device");
    require(dtype_of(tensor) == dtype, name, "has the wrong dtype");
    int64_t count = 1;
    for (int64_t size : shape) {
      require(size >= 0 && !__builtin_mul_overflow(count, size, &count), name, "has a bad size");
    }
    require(tensor.numel() == count, name, "has the wrong number of elements");
    const void* data = tensor.data_ptr();
    require(data != nullptr || count == 0, name, "has no storage");
    return data;
  }

  // Whether the elements span exactly as much memory as they fill.
  static bool is_dense(const Tensor& tensor) {
    int64_t last = 0;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
      last += (tensor.size(axis) - 1) * tensor.stride(axis);
    }
    return last + 1 == tensor.numel();
  }

  // A large output is often fresh from the system, and faulting it in 4 KB at a time costs
  // more than the kernel does.
  MYLIB_NOINLINE static void* prepared([[maybe_unused]] const Tensor& tensor, const void* data) {
#if defined(MADV_HUGEPAGE) && !defined(MYLIB_CUDA)
    constexpr uintptr_t kHugePage = 2 << 20;
    const uintptr_t bytes = tensor.numel() * tensor.element_size();
    if (bytes >= (8 << 20)) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(data);
      const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
      madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
              MADV_HUGEPAGE);
    }
#endif
    return const_cast<void*>(data);
  }

  [[maybe_unused]] int32_t device_;
  DeviceGuardHandle guard_ = nullptr;
};

}  // namespace mylib

#define MYLIB_QUOTE(name) #name
#define MYLIB_TEXT(macro) MYLIB_QUOTE(macro)

// Opens the body that lists the kernels: `list.add(TORCH_BOX(&f), "f(Tensor x, ...) -> ()");`.
#define MYLIB_KERNELS(list)                                                                \
  static void list_kernels(mylib::KernelList);                                             \
  [[maybe_unused]] static const bool kListed =                                             \
      (list_kernels({MYLIB_TEXT(MYLIB_NAMESPACE), MYLIB_TEXT(MYLIB_DISPATCH_KEY)}), true); \
  static void list_kernels(mylib::KernelList list)
