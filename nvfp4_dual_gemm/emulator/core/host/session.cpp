// The functions that Python calls. Each answers with text that lasts until the next call.
#include <cstdio>

#include "host/device.h"
#include "isa/decoder.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Every source defines this. Ours takes its tensors' views through the first pointer.
extern "C" void dual_gemm_entry(void*, void*, void*, void*, void*, void*, void*, int, int, int);

namespace emu {
namespace {

struct Request {
  struct Tensor {
    const char* name;
    u64 address, bytes, writable;
  };
  void* pointers[7];
  i64 sizes[3];
  const Tensor* tensors;
  u64 tensor_count;
  const u64* clusters;
  u64 cluster_count;
  u64 sms, host_threads, is_seeded, seed;
};

const char* answer(std::string words) {
  static std::string kept;
  return (kept = std::move(words)).c_str();
}

std::string json_array(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) list += text(list.empty() ? "" : ", ", item);
  return "[" + list + "]";
}

std::string json_counts(const Counts& c) {
  return text("{\"sm\": ", c.sm, ", \"smem_fill_bytes\": ", c.smem_fill_bytes,
              ", \"mmas\": ", c.mmas, ", \"mma_cycles\": ", i64(c.mma_cycles * 1000),
              "e-3, \"sfu_ops\": ", c.sfu_ops, ", \"tail_sfu_ops\": ", c.tail_sfu_ops,
              ", \"mma_smem_bytes\": ", c.mma_smem_bytes,
              ", \"tail_store_requests\": ", c.tail_store_requests,
              ", \"store_bytes\": ", c.store_bytes, ", \"store_sectors\": ", c.store_sectors,
              ", \"instructions_before_first_load\": ", c.instructions_before_first_load, "}");
}

std::string json_report(const Session& session) {
  const Outcome& outcome = session.outcome;
  const auto pair = [](auto& kind, auto& message) {
    return json_array({json_string(kind), json_string(message)});
  };
  std::vector<std::string> departures, ctas;
  for (const auto& [kind, message] : outcome.departures) departures.push_back(pair(kind, message));
  for (const Counts& counts : outcome.ctas) ctas.push_back(json_counts(counts));
  return text(
      "{\"fault\": ", outcome.fault ? pair(outcome.fault->kind, outcome.fault->message) : "null",
      ", \"departures\": ", json_array(departures), ", \"ctas\": ", json_array(ctas),
      ", \"launches\": ", json_array(session.launches),
      ", \"tensor_maps\": ", json_array(session.tensor_maps), "}");
}

void note_host_failure(std::string_view message) {
  guarded([&] { fault("host", message); });
}

[[noreturn]] void escape(std::initializer_list<Piece> message) {
  note_host_failure(join(message));
  std::longjmp(device().session.escape, 1);
}

void call_entry(const Request& request) {
  if (setjmp(device().session.escape)) return;
  try {
    void* const* p = request.pointers;
    dual_gemm_entry(p[0], p[1], p[2], p[3], p[4], p[5], p[6], request.sizes[0], request.sizes[1],
                    request.sizes[2]);
  } catch (const std::exception& error) {
    note_host_failure(error.what());
  } catch (...) {
    note_host_failure("the host code threw an exception");
  }
}

}  // namespace

std::string json_string(std::string_view words) {
  std::string quoted = "\"";
  for (const char c : words) {
    quoted += u8(c) < ' ' || c == '"' || c == '\\' ? "\\u00" + json_hex(&c, 1).substr(1, 2)
                                                   : std::string(1, c);
  }
  return quoted + '"';
}

std::string json_hex(const void* data, size_t bytes) {
  std::string quoted = "\"";
  for (const u8 byte : std::string_view(static_cast<const char*>(data), bytes)) {
    quoted += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  return quoted + '"';
}

// The linker sends the source's ways of ending the process here.
extern "C" void __wrap_abort() { escape({"the host code called abort()"}); }
extern "C" void __wrap_exit(int status) { escape({"the host code called exit(", status, ")"}); }
extern "C" void __wrap___assert_fail(const char* claim, const char* file, unsigned line,
                                     const char*) {
  escape({"the host code's assertion `", claim, "` failed at ", file, ":", line});
}

EXPORT const char* emulator_run(const Request* request) {
  Session& session = device().session = {};
  session.outcome.fault = device().load_fault;
  session.options = {u32(request->sms),
                     u32(request->host_threads),
                     request->is_seeded ? std::optional(request->seed) : std::nullopt,
                     {request->clusters, request->clusters + request->cluster_count}};
  for (u64 i = 0; i < request->tensor_count; ++i) {
    const Request::Tensor& tensor = request->tensors[i];
    session.tensors.push_back(
        {tensor.name, tensor.address, tensor.bytes, tensor.writable != 0, true});
  }
  if (!session.outcome.fault) call_entry(*request);
  return answer(json_report(session));
}

// One line for each instruction, in any kernel, that would fault as unsupported.
EXPORT const char* emulator_unsupported() {
  std::string lines = device().load_fault ? device().load_fault->message + "\n" : "";
  try {
    for (const auto& [stub, kernel] : device().kernels) {
      if (!kernel.module) continue;
      Program program(*kernel.module, kernel.name);
      decode(program);
      for (const std::string& line : program.unsupported) lines += line + "\n";
    }
  } catch (const Fault& fault) {
    lines += fault.message + "\n";
  }
  return answer(lines);
}

}  // namespace emu
