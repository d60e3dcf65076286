// This machine's ceilings, on all threads: memory read bandwidth, and the multiply-add rate in float32, bfloat16 and int8.
// ceilings.py builds and runs it.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512F__
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef unsigned ints __attribute__((vector_size(4 * LANES)));
enum { BYTES = 1 << 29, STREAMS = 4, CHAINS = 12, STEPS = 20000000, TRIES = 8 };
volatile float sink;

static double read_bytes_per_s(const ints *memory) {
  double start = omp_get_wtime();
#pragma omp parallel
  {
    size_t length = BYTES / sizeof(ints) / omp_get_num_threads() / STREAMS;
    const ints *mine = memory + STREAMS * length * omp_get_thread_num();
    ints sum = {0};
    for (size_t i = 0; i < length; i++)
      for (int s = 0; s < STREAMS; s++) sum += mine[s * length + i];
    for (int lane = 0; lane < LANES; lane++) sink += sum[lane];
  }
  return BYTES / (omp_get_wtime() - start);
}

static double flop_per_s(void) {
  double start = omp_get_wtime();
#pragma omp parallel
  {
    floats chain[CHAINS], scale = (floats){0} + 0.999f, offset = (floats){0} + sink;
    for (int c = 0; c < CHAINS; c++) chain[c] = offset + (float)c;
    for (long i = 0; i < STEPS; i++)
#pragma GCC unroll 12
      for (int c = 0; c < CHAINS; c++) chain[c] = chain[c] * scale + offset;
    for (int c = 0; c < CHAINS; c++)
      for (int lane = 0; lane < LANES; lane++) sink = chain[c][lane] * 1e-9f + 1;
  }
  return 2.0 * LANES * CHAINS * STEPS * omp_get_max_threads() / (omp_get_wtime() - start);
}

// Defines a function that times `dot`, which adds `products` products of %2 and %3 to each lane of %0, and may use %1.
// It is in assembly because GCC keeps the sums of intrinsics in memory, which halves the rate.
#define DOT_RATE(name, products, dot)                                                                   \
  static double name(void) {                                                                            \
    double start = omp_get_wtime();                                                                     \
    _Pragma("omp parallel") {                                                                           \
      ints chain[CHAINS] = {0}, spare, factor = (ints){0} + 0x3c013c01;                                 \
      for (long i = 0; i < STEPS; i++) _Pragma("GCC unroll 12")                                         \
        for (int c = 0; c < CHAINS; c++)                                                                \
          __asm__ volatile(dot : "+v"(chain[c]), "=&v"(spare) : "v"(factor), "v"(factor));              \
    }                                                                                                   \
    return 2.0 * products * LANES * CHAINS * STEPS * omp_get_max_threads() / (omp_get_wtime() - start); \
  }

#if defined(__AVX512VNNI__)
DOT_RATE(int8_per_s, 4, "vpdpbusd %2, %3, %0")
#elif defined(__AVXVNNI__)
DOT_RATE(int8_per_s, 4, "%{vex%} vpdpbusd %2, %3, %0")
#elif defined(__AVX2__)
// The sums stay in 16 bits, as those of narrow weights can for a while.
DOT_RATE(int8_per_s, 4, "vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0")
#else
static double int8_per_s(void) { return 0; }
#endif

#ifdef __AVX512BF16__
DOT_RATE(bfloat16_per_s, 2, "vdpbf16ps %2, %3, %0")
#else
static double bfloat16_per_s(void) { return 0; }
#endif

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
  ints *memory = aligned_alloc(1 << 21, BYTES);
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 1, BYTES);
  double bytes = 0, float32 = 0, bfloat16 = 0, int8 = 0;
  for (int i = 0; i < TRIES; i++) {
    bytes = larger(bytes, read_bytes_per_s(memory));
    float32 = larger(float32, flop_per_s());
    bfloat16 = larger(bfloat16, bfloat16_per_s());
    int8 = larger(int8, int8_per_s());
  }
  printf("%g %g %g %g\n", bytes, float32, bfloat16, int8);
}
