"""The client half that workloads on whole tables build on."""
