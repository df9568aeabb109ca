# SPDX-License-Identifier: GPL-2.0
# How to compile against the tree $(LUSTRE). src/releases.rs bridges what this finds.

# Lustre 2.17 has LNet's headers in the first folder, and later releases in the second.
lnet-folders := lnet/include include/linux
lustre-cflags := -include $(LUSTRE)/config.h \
	$(addprefix -I$(LUSTRE)/,$(lnet-folders) lnet/include/uapi lustre/include include/uapi include)

lnet-has = $(shell grep -qsF '$2' $(lnet-folders:%=$(LUSTRE)/%/lnet/$1) && echo --cfg lnet_has_$3)
lustre-rustflags := $(call lnet-has,lib-types.h,struct iov_iter *,recv_iter) \
	$(call lnet-has,lib-types.h,msg_t_start,start_time) \
	$(call lnet-has,lib-lnet.h,lnet_ni_set_default_cpts,default_cpts)

override KBUILD_EXTRA_SYMBOLS += $(LUSTRE)/Module.symvers
