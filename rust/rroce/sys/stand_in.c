// SPDX-License-Identifier: GPL-2.0
/* What the stand-ins for adapters need of macros and inline functions. Only in the build for tests. */

#include <linux/dma-direct.h>
#include <linux/iommu.h>
#include <linux/irq_work.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/pci.h>
#include <rdma/ib_verbs.h>

static char personality[16];
module_param_string(personality, personality, sizeof(personality), 0444);
MODULE_PARM_DESC(personality, "The adapter whose limits and habits the devices take on");

const char *rgni_personality(void)
{
	return personality;
}

struct rgni_interrupt {
	struct irq_work work;
	void (*handler)(void *);
	void *context;
};

static void interrupted(struct irq_work *work)
{
	struct rgni_interrupt *interrupt = container_of(work, struct rgni_interrupt, work);

	interrupt->handler(interrupt->context);
}

/* Returns once the handler has. irq_work_sync() may sleep, and the caller is a softirq. */
void rgni_call_in_hardirq(void (*handler)(void *), void *context)
{
	struct rgni_interrupt interrupt = { IRQ_WORK_INIT_HARD(interrupted), handler, context };

	if (irqs_disabled()) {
		handler(context);
		return;
	}
	/* On another CPU, the interrupt could still read the work after this frame is gone. */
	preempt_disable();
	irq_work_queue(&interrupt.work);
	while (irq_work_is_busy(&interrupt.work))
		cpu_relax();
	preempt_enable();
}

/* The PCI function under a port. */
struct device *rgni_port_dma_device(struct net_device *port)
{
	struct device *dev = port->dev.parent;

	while (dev && !dev_is_pci(dev))
		dev = dev->parent;
	return dev;
}

/* False if there is no IOMMU. The cards of the test cluster map no lists, so this costs them nothing. */
bool rgni_limit_iommu_merges(struct device *dev, unsigned int pages)
{
	if (!device_iommu_mapped(dev))
		return false;
	dma_set_max_seg_size(dev, pages * PAGE_SIZE);
	return true;
}

/* Zero, which is never a client's memory, if the device finds none there. */
static phys_addr_t dma_to_memory(struct device *dev, u64 address)
{
	struct iommu_domain *domain = iommu_get_domain_for_dev(dev);
	phys_addr_t found = domain ? iommu_iova_to_phys(domain, address) : dma_to_phys(dev, address);

	return pfn_valid(PHYS_PFN(found)) ? found : 0;
}

/*
 * Where the CPU finds the first of *len bytes. *len becomes the number that adjoin there.
 * Warns, and returns NULL, if the device would fault.
 */
void *rgni_dma_to_virt(struct device *dev, u64 address, u32 *len)
{
	phys_addr_t first = dma_to_memory(dev, address);
	u64 done = PAGE_SIZE - offset_in_page(address);

	if (WARN_ONCE(!first, "%#llx is not a DMA address\n", address))
		return NULL;
	while (done < *len && dma_to_memory(dev, address + done) == first + done)
		done += PAGE_SIZE;
	*len = min_t(u64, *len, done);
	return phys_to_virt(first);
}

void *rgni_ib_get_drvdata(struct ib_device *device)
{
	return dev_get_drvdata(&device->dev);
}

void rgni_ib_set_drvdata(struct ib_device *device, void *data)
{
	dev_set_drvdata(&device->dev, data);
}

struct net_device *rgni_stand_in_port(struct net *net, int ifindex)
{
	return dev_get_by_index(net, ifindex);
}
