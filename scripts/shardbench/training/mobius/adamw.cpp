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

inline uint32_t raw_bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

// Of one NaN for all, which no rounding makes a number.
inline uint32_t as_bits(float value) { return value != value ? 0x7fc00000 : raw_bits(value); }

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

struct Bf16AndResidual {  // updates.py explains it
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

// The compact state. compact.py explains the codes.

constexpr int32_t kOne = 0x3f800000;
constexpr uint32_t kPerPosition = 0x85ebca6b;
constexpr int kVarianceShift = 21, kMomentumShift = 19;

struct CompactConstants : Constants {
  float momentum_unit, variance_unit;
};

inline float from_code(int32_t code, int shift) { return as_float((code << shift) + kOne) - 1; }

inline int32_t to_code(float value, int shift, int32_t largest, uint32_t noise) {
  const uint32_t bits = raw_bits(value + 1) & 0x7fffffff;
  const int32_t code = (bits - kOne + (noise >> (32 - shift))) >> shift;
  return code < largest ? code : largest;
}

template <typename T>
void run_compact(void** tensors, int64_t size, const CompactConstants c, int threads) {
  const uint32_t* seeds = static_cast<uint32_t*>(tensors[0]);
  const uint32_t residual_seed = seeds[0], momentum_seed = seeds[1], variance_seed = seeds[2];
  const float per_momentum = 1 / c.momentum_unit, per_variance = 1 / c.variance_unit;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (size > kBlock)
  for (int64_t block = 0; block < size; block += kBlock) {
    // Copies of their own, or the compiler fears that a store of a byte changes them.
    const CompactConstants k = c;
    const T* gradient = static_cast<T*>(tensors[1]) + block;
    T* weights = static_cast<T*>(tensors[2]) + block;
    int8_t* momentum = static_cast<int8_t*>(tensors[3]) + block;
    uint8_t* variance = static_cast<uint8_t*>(tensors[4]) + block;
    int8_t* residual = sizeof(T) == 2 ? static_cast<int8_t*>(tensors[5]) + block : nullptr;
    const int32_t count = std::min(size - block, kBlock);
    const uint32_t first = block;
#pragma omp simd
    for (int32_t i = 0; i < count; ++i) {
      const uint32_t noise = (first + i) * kPerPosition;
      const int32_t old_m = momentum[i], old_v = variance[i];
      const float root = as_float(kOne + (old_v >> 3 << 23));
      const float old_size = from_code(std::abs(old_m), kMomentumShift) * root * k.momentum_unit;
      const float old_first = as_float(raw_bits(old_size) | (old_m & 0x80000000));
      const float old_second = from_code(old_v, kVarianceShift) * k.variance_unit;
      float w = widen(weights[i]);
      if constexpr (sizeof(T) == 2) w = as_float(raw_bits(w) + residual[i] * 256);

      const float g = widen(gradient[i]) * k.factor;
      const float m = k.beta1 * old_first + k.rest1 * g;
      const float v = k.beta2 * old_second + k.rest2 * g * g;
      w = w * k.decay - k.step_size * m / (std::sqrt(v) * k.correction + k.eps);

      const int32_t new_v = to_code(v * per_variance, kVarianceShift, 255, noise + variance_seed);
      const float ratio = std::fabs(m) * per_momentum * as_float(kOne - (new_v >> 3 << 23));
      const int32_t new_size = to_code(ratio, kMomentumShift, 127, noise + momentum_seed);
      variance[i] = new_v;
      momentum[i] = m < 0 ? -new_size : new_size;
      if constexpr (sizeof(T) == 2) {
        const uint32_t bits = as_bits(w);
        const uint32_t kept = (bits + ((noise + residual_seed) >> 24)) >> 8;
        weights[i] = (kept + 128) >> 8;
        residual[i] = kept;  // its low byte, read with a sign, is the distance to the weight
      } else {
        weights[i] = w;
      }
    }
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

// `tensors` are the seeds, the gradient, the weights, the momentum, the variance and, in
// bf16, the residual.
extern "C" void compact_adamw(void** tensors, int64_t size, bool bf16, const CompactConstants* c,
                              int threads) {
  (bf16 ? run_compact<uint16_t> : run_compact<float>)(tensors, size, *c, threads);
}
