// Hopper's matrix products, which a group of four warps starts together and waits for later.
// The tests' emulator replaces this file too.
//
// Each warp has 16 rows of the left factor and of the sums, laid out as for `multiply_add`. The
// right factor is in shared memory, as blocks of 8 columns:
//
//     [block][half of the summed axis][column][16 bytes]
#pragma once

#include <ptx.cuh>

// A descriptor has the address and two strides, from half to half and from block to block. All three
// count 16 bytes. The last is in a word of its own, which never changes.
struct SharedMatrix {
  unsigned low_word;

  static SharedMatrix at(const void* shared) {
    return {((unsigned)__cvta_generic_to_shared(shared) & 0x3ffff) >> 4 | 8 << 16};
  }

  SharedMatrix after_blocks(int blocks) const { return {low_word + 16 * blocks}; }
};

// Products do not see what a thread wrote to shared memory, unless it calls this before a barrier.
inline void show_shared_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Comes after the last write to the registers that products will use.
inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void wait_for_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// The compiler knows nothing of the wait, and would move a register's reads and writes across it.
inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

#define ONE_BLOCK(kind, sums) kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])
#define FOUR_BLOCKS(kind, sums, i) \
  ONE_BLOCK(kind, sums[i]), ONE_BLOCK(kind, sums[i + 1]), ONE_BLOCK(kind, sums[i + 2]), ONE_BLOCK(kind, sums[i + 3])

// Starts `sums = left * right`, or `sums += left * right` if it `adds`, for 64 columns.
#define DEFINE_START_PRODUCT(Type, Sum, kind, shape_and_types, signs)                              \
  inline void start_product(Type, Sum (&sums)[8][4], const unsigned (&left)[4], SharedMatrix right, \
                            bool adds) {                                                           \
    asm volatile("{ .reg .pred adds; .reg .b64 right; setp.ne.b32 adds, %37, 0; mov.b64 right, {%36, 16};"                                    \
                 "wgmma.mma_async.sync.aligned." shape_and_types                                   \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17," \
                 " %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"         \
                 "{%32, %33, %34, %35}, right, adds" signs "; }"                                     \
                 : FOUR_BLOCKS(kind, sums, 0), FOUR_BLOCKS(kind, sums, 4)                          \
                 : ONE_BLOCK("r", left), "r"(right.low_word), "r"((int)adds));                   \
  }

DEFINE_START_PRODUCT(Bits, int, "+r", "m64n64k256.s32.b1.b1.and.popc", "")
DEFINE_START_PRODUCT(Tf32, float, "+f", "m64n64k8.f32.tf32.tf32", ", 1, 1")

// The same for 8 columns.
inline void start_product(Bits, int (&sums)[4], const unsigned (&left)[4], SharedMatrix right, bool adds) {
  asm volatile("{ .reg .pred adds; .reg .b64 right; setp.ne.b32 adds, %9, 0; mov.b64 right, {%8, 16};"
               "wgmma.mma_async.sync.aligned.m64n8k256.s32.b1.b1.and.popc"
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, right, adds; }"
               : ONE_BLOCK("+r", sums)
               : ONE_BLOCK("r", left), "r"(right.low_word), "r"((int)adds));
}
// EXPERIMENT
#define DEFINE_WIDE(Type, Sum, kind, shape_and_types, signs) \
  inline void start_wide(Type, Sum (&sums)[2][8][4], const unsigned (&left)[4], SharedMatrix right, bool adds) { \
    asm volatile("{ .reg .pred adds; .reg .b64 right; setp.ne.b32 adds, %69, 0; mov.b64 right, {%68, 16}; wgmma.mma_async.sync.aligned." shape_and_types "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, {%64,%65,%66,%67}, right, adds" signs "; }" \
      : FOUR_BLOCKS(kind, sums[0], 0), FOUR_BLOCKS(kind, sums[0], 4), FOUR_BLOCKS(kind, sums[1], 0), FOUR_BLOCKS(kind, sums[1], 4) : ONE_BLOCK("r", left), "r"(right.low_word), "r"((int)adds)); }
DEFINE_WIDE(Bits, int, "+r", "m64n128k256.s32.b1.b1.and.popc", "")
DEFINE_WIDE(Tf32, float, "+f", "m64n128k8.f32.tf32.tf32", ", 1, 1")
