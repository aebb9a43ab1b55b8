#pragma once

#include "harness/result/result.h"

namespace twinstep {

struct ReportRequest {
  std::vector<Path> results;
  Path out;
  std::optional<Path> figures;
  std::string format = "png";  // of the figures
};

struct ReportResult {
  ExitCode exit_code = ExitCode::ok;  // if not ok, Python has written why to stderr
  std::string written;                // its words for what it wrote
};

/// Draws results as an HTML page, with the Python package twinstep_reports.
ReportResult draw_report(const ReportRequest& request);

}  // namespace twinstep
