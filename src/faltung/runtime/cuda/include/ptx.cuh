// The instructions that plain C++ cannot express. The tests' emulator replaces this file.
#pragma once

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

// The low (0) or high (1) half of a word, as a float.
inline float widen(Half, unsigned word, int half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(word >> 16 * half)));
  return value;
}

inline float widen(BFloat16, unsigned word, int half) {
  return __uint_as_float(half ? word & 0xffff0000u : word << 16);
}

// Two floats, rounded to nearest even, as one word.
inline unsigned narrow(Half, float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

inline unsigned narrow(BFloat16, float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// Tensor cores would cut the last 13 bits off.
inline unsigned rounded_to_tf32(float value) {
  unsigned word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
  return word;
}

// Within about 1e-6, and with no care for subnormal numbers: two instructions each.
inline float quick_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.442695041f));
  return power;
}

inline float quick_quotient(float numerator, float denominator) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(denominator));
  return numerator * denominator;
}

// NaN if either is.
inline float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Keeps the compiler from moving loads across this point. It emits no instruction.
inline void forget_memory() { asm volatile("" ::: "memory"); }

// The same address in global memory. The compiler cannot see how it came about, so it keeps it in
// a register, where it would otherwise work the whole sum out again for every access.
template <class Value>
Value* settled(Value* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Likewise for a number, so that what follows from it is worked out once.
inline int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

// The opposite: what follows from it is worked out here, each time, and takes no registers before.
inline unsigned unknown(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Loads 2 to 16 bytes if they are `wanted`. From an `if`, the compiler would make a copy under the
// same condition, and its few predicate registers would then bound the loads in flight.
#define LOAD(kind, type_and_target)                                                                            \
  asm kind("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted ld.global.nc." type_and_target ", [%4]; }" \
           : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : "l"(address), "r"((int)wanted))
#define DEFINE_LOAD(name, kind)                                               \
  template <class Value>                                                      \
  Value name(const Value* address, bool wanted) {                             \
    unsigned words[4] = {};                                                   \
    if constexpr (sizeof(Value) == 2) LOAD(kind, "u16 %0");                   \
    if constexpr (sizeof(Value) == 4) LOAD(kind, "u32 %0");                   \
    if constexpr (sizeof(Value) == 8) LOAD(kind, "v2.u32 {%0, %1}");          \
    if constexpr (sizeof(Value) == 16) LOAD(kind, "v4.u32 {%0, %1, %2, %3}"); \
    Value value;                                                              \
    memcpy(&value, words, sizeof(value));                                     \
    return value;                                                             \
  }

DEFINE_LOAD(load_or_zeros, )
DEFINE_LOAD(load_now_or_zeros, volatile)  // which the compiler does not put off until it is needed
#undef DEFINE_LOAD
#undef LOAD

// Stores 2 to 16 bytes if they are `wanted`, without a branch.
template <class Value>
void store_if(Value* address, Value value, bool wanted) {
  unsigned words[4] = {};
  memcpy(words, &value, sizeof(value));
#define STORE(type, source)                                                                                     \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.global." type " [%4], " source "; }" \
               ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(address), "r"((int)wanted))
  if constexpr (sizeof(Value) == 2) STORE("u16", "%0");
  if constexpr (sizeof(Value) == 4) STORE("u32", "%0");
  if constexpr (sizeof(Value) == 8) STORE("v2.u32", "{%0, %1}");
  if constexpr (sizeof(Value) == 16) STORE("v4.u32", "{%0, %1, %2, %3}");
#undef STORE
}

// Stores 16 bytes to shared memory, or zeros, in fewer instructions than choosing each word takes.
inline void store_or_zeros(void* shared, const unsigned (&words)[4], bool wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.shared.v4.u32 [%4], {%0, %1, %2, %3};"
               "@!wanted st.shared.v4.u32 [%4], {0, 0, 0, 0}; }"
               ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"((unsigned)__cvta_generic_to_shared(shared)), "r"((int)wanted));
}

// Starts to bring a range to L2. Its address and size are multiples of 16.
inline void prefetch_to_l2(const void* address, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// `address + count * bytes`, in one instruction that the compiler cannot take apart.
inline char* advanced(char* address, unsigned count, unsigned bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(bytes));
  return address;
}

// Loads 4, 8 or 16 bytes through the read-only (texture) cache. No thread may write them meanwhile.
template <class Value>
Value load_read_only(const Value* address) {
  const auto as = [&](auto words) {
    words = __ldg(reinterpret_cast<const decltype(words)*>(address));
    Value value;
    memcpy(&value, &words, sizeof(value));
    return value;
  };
  if constexpr (sizeof(Value) == 4) return as(0.f);
  else if constexpr (sizeof(Value) == 8) return as(float2());
  else return as(float4());
}

// The shared memory that the launch asked for.
template <class Value>
Value* dynamic_shared() {
  extern __shared__ float4 dynamic_shared_memory[];
  return reinterpret_cast<Value*>(dynamic_shared_memory);
}

// Starts a copy of 4, 8 or 16 bytes from global to shared memory, past the registers. Unless
// `wanted`, it writes zeros and reads nothing.
template <int bytes>
void copy_async(void* shared, const void* global, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :
               : "r"((unsigned)__cvta_generic_to_shared(shared)), "l"(global), "n"(bytes),
                 "r"(wanted ? bytes : 0)
               : "memory");
}

inline void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Starts such a copy of 16 bytes that takes no room in L1.
inline void stream_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"((unsigned)__cvta_generic_to_shared(shared)), "l"(global)
               : "memory");
}

inline void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest `pending`.
template <int pending>
void wait_for_groups_of_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// A warp loads four 8x8 matrices of 16-bit values from shared memory. Lane 8i + r gives the address
// of row r of matrix i. Lane l gets, in words[i], columns 2(l % 4) and 2(l % 4) + 1 of row l / 4.
inline void load_matrices(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
}

// The same, with each matrix transposed.
inline void load_transposed_matrices(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
}

// A warp adds a product to a 16x8 matrix, on tensor cores. Each word is a lane's share of an 8x8
// matrix, as `load_matrices` gives it; the words of b hold transposes.
//
//   | sums[0] sums[1] |  +=  | a0 a2 |  | b0 |      or, at half the cost,      | a0 |  | b0 |
//   | sums[2] sums[3] |      | a1 a3 |  | b1 |                                 | a1 |
#define DEFINE_MULTIPLY_ADD(Type, suffix)                                                       \
  inline void multiply_add(Type, float (&sums)[4], unsigned a0, unsigned a1, unsigned a2,       \
                           unsigned a3, unsigned b0, unsigned b1) {                             \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." suffix "." suffix ".f32 "                      \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                            \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                \
  }                                                                                             \
  inline void multiply_add(Type, float (&sums)[4], unsigned a0, unsigned a1, unsigned b0) {     \
    asm("mma.sync.aligned.m16n8k8.row.col.f32." suffix "." suffix ".f32 "                       \
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                                   \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                            \
        : "r"(a0), "r"(a1), "r"(b0));                                                           \
  }

DEFINE_MULTIPLY_ADD(Half, "f16")
DEFINE_MULTIPLY_ADD(BFloat16, "bf16")

// The same for floats, of which the first 19 bits count. Each word is a lane's share of an 8x4
// matrix: lane l has column l % 4 of row l / 4.
struct Tf32 {};

inline void multiply_add(Tf32, float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                         unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// The same for bits, 32 to a word: a product is their AND.
struct Bits {};

inline void multiply_add(Bits, int (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                         unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
