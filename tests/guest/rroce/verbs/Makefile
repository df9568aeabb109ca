# SPDX-License-Identifier: GPL-2.0
# make -C OUTPUT -f THIS

VPATH := $(dir $(MAKEFILE_LIST))
CFLAGS := -O1 -Wall -Werror
LDLIBS := -libverbs -lpthread
PROGRAMS := emit exchange hog keys local objects scribble target

all: $(PROGRAMS)
$(PROGRAMS): common.o
$(PROGRAMS:=.o) common.o: common.h
