"""The compilers, build tools and CUDA toolkits of this machine, and the toolkits that forkctl fetches."""
