// AdamW in one pass over host memory: the gradient in, the state updated, the weight out.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

constexpr int64_t kBlock = 1 << 17;  // threads take these in turn, so a slow one holds none up
constexpr int64_t kLine = 64;
constexpr int64_t kAhead = 1024;

struct Constants {
  float factor, decay, beta1, rest1, beta2, rest2, step_size, correction, eps;
};

inline float widen(float value) { return value; }

inline float widen(uint16_t bf16) {
  const uint32_t bits = uint32_t{bf16} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint16_t narrow(float value) {  // to the nearest, and a tie to even
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename T>
inline void update(const T* gradient, T* weights, float* __restrict master,
                   float* __restrict first, float* __restrict second, int64_t start, int64_t count,
                   const Constants c) {
#pragma omp simd
  for (int64_t i = start; i < start + count; ++i) {
    const float g = widen(gradient[i]) * c.factor;
    const float m = c.beta1 * first[i] + c.rest1 * g;
    const float v = c.beta2 * second[i] + c.rest2 * g * g;
    const float w = master[i] * c.decay - c.step_size * m / (std::sqrt(v) * c.correction + c.eps);
    first[i] = m;
    second[i] = v;
    master[i] = w;
    if constexpr (sizeof(T) == 2) weights[i] = narrow(w);
  }
}

// The hardware's prefetchers stop at every 4 KiB, and leave a core short of its bandwidth.
template <typename T>
inline void prefetch(const T* line) {
  for (int64_t i = 0; i < kLine; i += 64 / sizeof(T)) __builtin_prefetch(line + kAhead + i, 0, 2);
}

template <typename T>
void run(void** tensors, int64_t size, const Constants c, int threads) {
  T *gradient = static_cast<T*>(tensors[0]), *weights = static_cast<T*>(tensors[1]);
  float *master = static_cast<float*>(tensors[2]), *first = static_cast<float*>(tensors[3]),
        *second = static_cast<float*>(tensors[4]);
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (size > kBlock)
  for (int64_t block = 0; block < size; block += kBlock) {
    const int64_t end = std::min(size, block + kBlock);
    int64_t i = block;
    for (; i + kLine <= end; i += kLine) {
      prefetch(gradient + i), prefetch(weights + i), prefetch(master + i);
      prefetch(first + i), prefetch(second + i);
      update(gradient, weights, master, first, second, i, kLine, c);
    }
    update(gradient, weights, master, first, second, i, end - i, c);
  }
}

}  // namespace

// `tensors` are the gradient, the weights, the master and the two moments. In fp32 the weights are
// the master, and in bf16 they may be the gradient.
extern "C" void adamw(void** tensors, int64_t size, bool bf16, const Constants* c, int threads) {
  (bf16 ? run<uint16_t> : run<float>)(tensors, size, *c, threads);
}
