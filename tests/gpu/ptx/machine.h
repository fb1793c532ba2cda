// What a kernel that was translated from PTX runs on. Every register holds 64 raw bits.

#include <fenv.h>

typedef unsigned long u64;
typedef long s64;
typedef unsigned __int128 u128;
typedef __int128 s128;

enum { FINISHED, AT_BARRIER, AT_EXCHANGE };
enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, ILLEGAL_INSTRUCTION = 715 };
#define ON_DEVICE (1ul << 55)  // as in simulated/device.cpp

typedef struct Thread {
  void* resume;
  struct Thread* warp;
  u64 id, offered;  // the latter to the other threads of its warp
  u64 registers[REGISTERS], memory[WORDS];
} Thread;

static u64 block, shared_bytes, fault, *arguments;
static char shared[1 << 18], nowhere[64];

#define PUN(from, to, x) (((union { from a; to b; }){.a = (x)}).b)
static double get_f64(u64 x) { return PUN(u64, double, x); }
static float get_f32(u64 x) { return PUN(unsigned, float, x); }
static float get_f16(u64 x) { return PUN(unsigned short, _Float16, x); }
static float get_bf16(u64 x) { return get_f32(x << 16); }
static u64 put_f64(double x) { return PUN(double, u64, x); }
static u64 put_f32(float x) { return PUN(float, unsigned, x); }
static u64 put_f16(double x) { return PUN(_Float16, unsigned short, x); }
static u64 put_bf16(float x) { return x != x ? 0x7FFF : (put_f32(x) + 0x7FFF + (put_f32(x) >> 16 & 1)) >> 16; }

static float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
static double saturated(double x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
static s128 clamped(double x, s128 low, s128 high) { return x != x ? 0 : x <= low ? low : x >= high ? high : (s128)x; }
static double least(double a, double b) { return a != a || b < a || (a == b && __builtin_signbit(b)) ? b : a; }

static u64 field(u64 x, u64 at, u64 length, int width, int is_signed) {
  if (!length) return 0;
  s128 whole = is_signed ? (s64)(x << (64 - width)) >> (64 - width) : (s128)(x << (64 - width) >> (64 - width));
  u128 raised = (u128)(whole >> (at < 64 ? at : 64)) << (128 - (length < 64 ? length : 64));
  int drop = 128 - (length < 64 ? length : 64);
  return is_signed ? (s128)raised >> drop : raised >> drop;
}

static u64 permuted(u64 bytes, u64 choices) {
  u64 result = 0;
  for (int at = 0; at < 4; at++, choices >>= 4) {
    u64 byte = bytes >> 8 * (choices & 7) & 255;
    result |= (choices & 8 ? (byte >> 7) * 255 : byte) << 8 * at;
  }
  return result;
}

static char* checked(char* place, u64 address, u64 bytes, int is_legal) {
  if (is_legal && address % bytes == 0) return place;
  fault = is_legal ? MISALIGNED_ADDRESS : ILLEGAL_ADDRESS;
  return nowhere;
}
static char* in_global(u64 at, u64 bytes) { return checked((char*)(at ^ ON_DEVICE), at, bytes, at >> 48 == 128); }
static char* in_shared(unsigned at, u64 bytes) { return checked(shared + at, at, bytes, at + bytes <= shared_bytes); }
static char* in_thread(u64 at, u64 bytes) { return (char*)at; }

static int run(Thread* t);

// A warp runs alone from one barrier to the next, so a race between warps has its worst outcome.
u64 launch(u64 blocks, u64 threads, u64 bytes, u64* given) {
  static Thread all[1024];
  arguments = given, shared_bytes = bytes, fault = 0;
  for (u64 count = 0; count < blocks && !fault; count++) {
    block = blocks - 1 - count;
    __builtin_memset(shared, 0xFF, bytes);
    for (u64 id = 0; id < threads; id++) all[id].resume = 0, all[id].id = id, all[id].warp = all + id / 32 * 32;
    for (int state = AT_BARRIER; state != FINISHED && !fault;) {
      for (u64 first = 0; first < threads; first += 32) {
        do {
          state = run(all + first);
          for (int lane = 1; lane < 32; lane++) {
            if (run(all + first + lane) != state) fault = ILLEGAL_INSTRUCTION;
          }
        } while (state == AT_EXCHANGE && !fault);
      }
    }
  }
  return fault;
}
