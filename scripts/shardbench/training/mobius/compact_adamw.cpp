// AdamW on compact state, in one pass over host memory. compact_codes.py explains the codes.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

constexpr int64_t kBlock = 1 << 17;  // threads take these in turn, so a slow one holds none up
constexpr int32_t kOne = 0x3f800000;
constexpr uint32_t kPerPosition = 0x85ebca6b;
constexpr int kVarianceShift = 21, kMomentumShift = 19;

struct Constants {
  float factor, decay, beta1, rest1, beta2, rest2, step_size, correction, eps;
  float momentum_unit, variance_unit;
};

inline float as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t as_bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float widen(float value) { return value; }
inline float widen(uint16_t bf16) { return as_float(uint32_t{bf16} << 16); }

inline float from_code(int32_t code, int shift) { return as_float((code << shift) + kOne) - 1; }

inline int32_t to_code(float value, int shift, int32_t largest, uint32_t noise) {
  const uint32_t bits = as_bits(value + 1) & 0x7fffffff;
  const int32_t code = (bits - kOne + (noise >> (32 - shift))) >> shift;
  return code < largest ? code : largest;
}

template <typename T>
void run(void** tensors, int64_t size, const Constants c, int threads) {
  const uint32_t* seeds = static_cast<uint32_t*>(tensors[0]);
  const uint32_t residual_seed = seeds[0], momentum_seed = seeds[1], variance_seed = seeds[2];
  const float per_momentum = 1 / c.momentum_unit, per_variance = 1 / c.variance_unit;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (size > kBlock)
  for (int64_t block = 0; block < size; block += kBlock) {
    // Copies of their own, or the compiler fears that a store of a byte changes them.
    const Constants k = c;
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
      const float old_first = as_float(as_bits(old_size) | (old_m & 0x80000000));
      const float old_second = from_code(old_v, kVarianceShift) * k.variance_unit;
      float w = widen(weights[i]);
      if constexpr (sizeof(T) == 2) w = as_float(as_bits(w) + residual[i] * 256);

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
        const uint32_t bits = w != w ? 0x7fc00000 : as_bits(w);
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

// `tensors` are the seeds, the gradient, the weights, the momentum, the variance and, in
// bf16, the residual.
extern "C" void adamw(void** tensors, int64_t size, bool bf16, const Constants* c, int threads) {
  (bf16 ? run<uint16_t> : run<float>)(tensors, size, *c, threads);
}
