// This machine's two ceilings: memory read bandwidth and float32 multiply-add rate, on all threads.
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

int main(void) {
  ints *memory = aligned_alloc(1 << 21, BYTES);
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 1, BYTES);
  double bytes = 0, flop = 0;
  for (int i = 0; i < TRIES; i++) {
    double b = read_bytes_per_s(memory), f = flop_per_s();
    if (b > bytes) bytes = b;
    if (f > flop) flop = f;
  }
  printf("%g %g\n", bytes, flop);
}
