// Times the Blackwell kernel's loads and stores, and other ways to do them, on a Hopper GPU.
#include <algorithm>
#include <cstdio>
#include <random>
#include <vector>

#include "kernel.cuh"

namespace nvfp4::proxy {

constexpr int kM = 768, kN = 4096, kK = 7168;
constexpr int kLaunches = 50, kRounds = 31;
constexpr int kShortStages = 2, kAllStages = kK / kStageK;
// With few CTAs the limit is one SM's own. With many it is L2, which is slower than a B200's.
constexpr int kFewCtas = 16, kManyCtas = 128;
constexpr uint16_t kUnwritten = 0xFFFF;

void* random_bytes(size_t count) {
  static std::mt19937 generator;
  std::vector<uint32_t> words(count / 4);
  std::generate(words.begin(), words.end(), std::ref(generator));
  void* bytes;
  NVFP4_CHECK_CUDA(cudaMalloc(&bytes, count));
  NVFP4_CHECK_CUDA(cudaMemcpy(bytes, words.data(), count, cudaMemcpyHostToDevice));
  return bytes;
}

Operand random_operand(int rows) {
  const int64_t codes = int64_t{rows} * kK / 2, scales = codes / 8;
  return {random_bytes(codes), kK / 2, codes, random_bytes(scales), scales};
}

const Problem& problem() {
  static const Problem p{kM,
                         kN,
                         kK,
                         1,
                         random_operand(kM),
                         random_operand(kN),
                         random_operand(kN),
                         random_bytes(kM * kN * 2)};
  return p;
}

// The median time of a launch, in a graph of them. Every CTA must have written its whole tile.
template <class Tiling, class Tail, int kLateStrips = 0>
double microseconds(int ctas, int stages) {
  const auto kernel = proxy_kernel<Tiling, Tail, kLateStrips>;
  const Params params = Tiling::params(problem(), stages);
  constexpr int kSharedBytes = sizeof(Shared<Tiling>);
  NVFP4_CHECK_CUDA(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  std::vector<uint16_t> c(kM * kN, kUnwritten);
  NVFP4_CHECK_CUDA(cudaMemcpy(params.output, c.data(), 2 * c.size(), cudaMemcpyHostToDevice));

  const cudaStream_t stream = cudaStreamPerThread;
  cudaGraph_t graph;
  cudaGraphExec_t launches;
  NVFP4_CHECK_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < kLaunches; ++i) {
    kernel<<<ctas, sm100::kThreads, kSharedBytes, stream>>>(params);
  }
  NVFP4_CHECK_CUDA(cudaStreamEndCapture(stream, &graph));
  NVFP4_CHECK_CUDA(cudaGraphInstantiate(&launches, graph));

  cudaEvent_t marks[kRounds + 1];
  for (cudaEvent_t& mark : marks) {
    NVFP4_CHECK_CUDA(cudaEventCreate(&mark));
    NVFP4_CHECK_CUDA(cudaGraphLaunch(launches, stream));
    NVFP4_CHECK_CUDA(cudaEventRecord(mark, stream));
  }
  NVFP4_CHECK_CUDA(cudaStreamSynchronize(stream));
  float ms[kRounds];
  for (int i = 0; i < kRounds; ++i) {
    NVFP4_CHECK_CUDA(cudaEventElapsedTime(&ms[i], marks[i], marks[i + 1]));
  }
  for (cudaEvent_t mark : marks) NVFP4_CHECK_CUDA(cudaEventDestroy(mark));
  NVFP4_CHECK_CUDA(cudaGraphExecDestroy(launches));
  NVFP4_CHECK_CUDA(cudaGraphDestroy(graph));

  NVFP4_CHECK_CUDA(cudaMemcpy(c.data(), params.output, 2 * c.size(), cudaMemcpyDeviceToHost));
  const int64_t written = c.size() - std::count(c.begin(), c.end(), kUnwritten);
  const int64_t due =
      std::is_same_v<Tail, NoStores> ? 0 : ctas * Tiling::kRows / kPairCtas * Tiling::kColumns;
  require(written == due, "the proxy must write ", due, " outputs, but wrote ", written);
  std::sort(ms, ms + kRounds);
  return ms[kRounds / 2] * 1e3 / kLaunches;
}

// What a tail adds to a short launch.
template <class Tiling, class Tail, int kLateStrips = 0>
void print_added() {
  for (int ctas : {kFewCtas, kManyCtas}) {
    std::printf("%10.2f", microseconds<Tiling, Tail, kLateStrips>(ctas, kShortStages) -
                              microseconds<Tiling, NoStores>(ctas, kShortStages));
  }
}

template <class Tail, int kLateOfTwo, int kLateOfFour>
void print_tail(const char* name) {
  std::printf("%-36s", name);
  print_added<Tiling<256, 64>, Tail, kLateOfTwo>();
  print_added<Tiling<256, 128>, Tail, kLateOfFour>();
  std::puts("");
}

template <int kLateOfTwo, int kLateOfFour>
void print_tails(const char* title) {
  std::printf("\n%-36s%20s%20s\n", title, "64 columns", "128 columns");
  std::printf("%-36s%10d%10d%10d%10d\n", "CTAs", kFewCtas, kManyCtas, kFewCtas, kManyCtas);
  print_tail<HalfSectors, kLateOfTwo, kLateOfFour>("half sectors, as the entries");
  print_tail<RowPerLane, kLateOfTwo, kLateOfFour>("a row for each lane");
  print_tail<Sectors, kLateOfTwo, kLateOfFour>("a sector for each row");
  print_tail<WholeLines, kLateOfTwo, kLateOfFour>("whole lines");
  print_tail<TmaStrips, kLateOfTwo, kLateOfFour>("TMA strips");
}

template <class Tiling, class Tail>
void print_tiling(const char* name) {
  std::printf("%-36s", name);
  for (int ctas : {kFewCtas, 2 * kFewCtas}) {
    const double added = microseconds<Tiling, NoStores>(ctas, kAllStages) -
                         microseconds<Tiling, NoStores>(ctas, kShortStages);
    std::printf("%10.0f", added * 1e3 / (kAllStages - kShortStages));
  }
  print_added<Tiling, Tail>();
  std::puts("");
}

void run() {
  cudaDeviceProp gpu;
  NVFP4_CHECK_CUDA(cudaGetDeviceProperties(&gpu, 0));
  require(gpu.major == 9, "the proxy needs a Hopper GPU, but found ", gpu.name);
  std::printf("A proxy for the Blackwell kernel, with no MMAs, on %s\n", gpu.name);

  print_tails<0, 0>("us that the stores add");
  print_tails<2, 2>("us with the default leads' SiLU");
  print_tails<2, 4>("us with all of the SiLU");

  std::printf("\n%-36s%20s%20s\n", "Tiling", "ns to fill a stage", "us of stores");
  std::printf("%-36s%10d%10d%10d%10d\n", "CTAs", kFewCtas, 2 * kFewCtas, kFewCtas, kManyCtas);
  print_tiling<Tiling<256, 128>, TmaStrips>("256x128");
  print_tiling<Tiling<256, 96>, Sectors>("256x96, gathered columns");
  print_tiling<Tiling<192, 128>, TmaStrips>("192x128, gathered rows");
}

}  // namespace nvfp4::proxy

int main() try { nvfp4::proxy::run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
