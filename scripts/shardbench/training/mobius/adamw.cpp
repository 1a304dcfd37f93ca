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

inline float as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t as_bits(float value) {  // of one NaN for all, which no rounding makes a number
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7fc00000 : bits;
}

inline float widen(float value) { return value; }
inline float widen(uint16_t bf16) { return as_float(uint32_t{bf16} << 16); }

// The hardware's prefetchers stop at every 4 KiB, and leave a core short of its bandwidth.
template <typename T>
inline void prefetch(const T* line) {
  for (int64_t i = 0; i < kLine; i += 64 / sizeof(T)) __builtin_prefetch(line + kAhead + i, 0, 2);
}

// The two ways in which a master is held.

struct Fp32 {
  using Gradient = float;
  float* master;
  explicit Fp32(void** tensors) : master(static_cast<float*>(tensors[1])) {}
  void fetch(int64_t i) const { prefetch(master + i); }
  float load(int64_t i) const { return master[i]; }
  void store(int64_t i, float value) const { master[i] = value; }
};

struct Bf16AndResidual {  // residual.py explains it
  using Gradient = uint16_t;
  uint16_t* weights;
  int16_t* residual;
  explicit Bf16AndResidual(void** tensors)
      : weights(static_cast<uint16_t*>(tensors[1])), residual(static_cast<int16_t*>(tensors[4])) {}
  void fetch(int64_t i) const { prefetch(weights + i), prefetch(residual + i); }
  float load(int64_t i) const { return as_float((uint32_t{weights[i]} << 16) + residual[i]); }
  void store(int64_t i, float value) const {
    const uint32_t bits = as_bits(value);
    weights[i] = (bits + 0x8000) >> 16;
    residual[i] = bits;
  }
};

template <bool kWeights, bool kMoments, typename Master>
inline void update(const typename Master::Gradient* gradient, const Master master,
                   float* __restrict first, float* __restrict second, int64_t start, int64_t count,
                   const Constants c) {
#pragma omp simd
  for (int64_t i = start; i < start + count; ++i) {
    const float g = widen(gradient[i]) * c.factor;
    const float m = c.beta1 * first[i] + c.rest1 * g;
    const float v = c.beta2 * second[i] + c.rest2 * g * g;
    if constexpr (kMoments) {
      first[i] = m;
      second[i] = v;
    }
    if constexpr (kWeights) {
      const float change = c.step_size * m / (std::sqrt(v) * c.correction + c.eps);
      master.store(i, master.load(i) * c.decay - change);
    }
  }
}

template <bool kWeights, bool kMoments, typename Master>
void run(void** tensors, int64_t size, const Constants c, int threads) {
  const auto* gradient = static_cast<typename Master::Gradient*>(tensors[0]);
  const Master master(tensors);
  float *first = static_cast<float*>(tensors[2]), *second = static_cast<float*>(tensors[3]);
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (size > kBlock)
  for (int64_t block = 0; block < size; block += kBlock) {
    const int64_t end = std::min(size, block + kBlock);
    int64_t i = block;
    for (; i + kLine <= end; i += kLine) {
      prefetch(gradient + i), prefetch(first + i), prefetch(second + i);
      if constexpr (kWeights) master.fetch(i);
      update<kWeights, kMoments>(gradient, master, first, second, i, kLine, c);
    }
    update<kWeights, kMoments>(gradient, master, first, second, i, end - i, c);
  }
}

template <bool kWeights, bool kMoments>
void run_any(void** tensors, int64_t size, bool bf16, const Constants c, int threads) {
  if (bf16) {
    run<kWeights, kMoments, Bf16AndResidual>(tensors, size, c, threads);
  } else {
    run<kWeights, kMoments, Fp32>(tensors, size, c, threads);
  }
}

}  // namespace

// `tensors` are the gradient, the weights, the two moments and, in bf16, the residual.
extern "C" void adamw(void** tensors, int64_t size, bool bf16, const Constants* c, int threads) {
  run_any<true, true>(tensors, size, bf16, *c, threads);
}

// The same update in two passes, in this order. The first leaves the moments as they were.
extern "C" void adamw_weights(void** tensors, int64_t size, bool bf16, const Constants* c,
                              int threads) {
  run_any<true, false>(tensors, size, bf16, *c, threads);
}

extern "C" void adamw_moments(void** tensors, int64_t size, bool bf16, const Constants* c,
                              int threads) {
  run_any<false, true>(tensors, size, bf16, *c, threads);
}
