"""`uspace report`, in four stages: read/, numbers/, content/, write/. See docs/report.md."""
