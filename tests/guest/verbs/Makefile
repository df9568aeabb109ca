# SPDX-License-Identifier: GPL-2.0
# make -C OUTPUT -f THIS

VPATH := $(dir $(MAKEFILE_LIST))
CFLAGS := -O1 -Wall -Werror
LDLIBS := -libverbs
PROGRAMS := exchange local objects scribble target

all: $(PROGRAMS)
$(PROGRAMS): common.o
$(PROGRAMS:=.o) common.o: common.h
