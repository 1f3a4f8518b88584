# The rules behind build.sh, which passes the folders in.
.DELETE_ON_ERROR:
.PHONY: libraries tests

CXX := g++
CXXFLAGS := -std=c++20 -O2 -mavx2 -mfma -fPIC -Wall -Wextra -Werror -I. $(INCLUDES)
# The libraries also run in an image without libstdc++. They stay loaded after dlclose, since they
# hold a signal handler and the count of calls.
LDFLAGS := -shared -static-libstdc++ -Wl,--version-script=exports.map,-z,defs,-z,nodelete

objects = $(patsubst %.cpp,$(OBJECTS)/%.o,$(wildcard $(addsuffix /*.cpp,$(1))))

SHARED_OBJECTS := $(addprefix $(LIBRARIES)/,libcuda.so.1 libnvrtc.so.12 libcublas.so.12 \
  libcublasLt.so.12 libnccl.so.2)

libraries: $(SHARED_OBJECTS)
tests: $(OBJECTS)/self-test $(OBJECTS)/compare-wrappers

$(LIBRARIES)/libcuda.so.1: $(call objects,common driver simt)
$(LIBRARIES)/libnvrtc.so.12: $(call objects,common nvrtc)
$(LIBRARIES)/libcublas.so.12: $(call objects,common cublas)
$(LIBRARIES)/libcublasLt.so.12: $(call objects,common cublas_lt) \
  $(addprefix $(OBJECTS)/cublas/,gemm.o rules.o)
$(LIBRARIES)/libnccl.so.2: $(call objects,common nccl)

# A library is renamed into place, so that a process never loads half of one.
$(LIBRARIES)/lib%: exports.map
	$(CXX) $(LDFLAGS) -Wl,-soname,$(@F) $(filter %.o,$^) -o $(OBJECTS)/$(@F)
	mv $(OBJECTS)/$(@F) $@
	ln -sf $(@F) $(basename $@)

$(OBJECTS)/self-test: $(call objects,tests) $(OBJECTS)/common/files.o $(SHARED_OBJECTS)
	$(CXX) $^ -o $@

# It runs with NVIDIA's library of that name.
$(OBJECTS)/compare-wrappers: $(call objects,tests/wrappers) $(OBJECTS)/common/files.o \
  $(LIBRARIES)/libnvrtc.so.12
	$(CXX) $^ -o $@

$(OBJECTS)/%.o: %.cpp build.mk
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -MMD -MP -c $< -o $@

# The hot loops.
$(OBJECTS)/cublas/gemm.o $(OBJECTS)/simt/warp.o: CXXFLAGS += -O3

# Tests take longer to optimise than to run.
$(OBJECTS)/tests/%.o: CXXFLAGS += -O0

# The assembler includes these, which -MMD does not see.
$(OBJECTS)/common/device_headers.o: $(wildcard device/*)

-include $(wildcard $(OBJECTS)/*/*.d $(OBJECTS)/*/*/*.d)
