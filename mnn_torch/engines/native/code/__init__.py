"""A typed builder for vector code in LLVM's language, and the compiler that makes it callable."""
