"""The server half that workloads on whole tables build on."""
