//! The nonblocking form of each collective. It takes its data by value and runs on the group's worker thread.

use std::ops::DerefMut;

use super::api::Group;
use super::element::{Element, Operator};
use super::worker::Handle;

impl Group {
    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Handle<()> {
        self.start(Group::barrier)
    }

    /// Starts a [`broadcast`](Self::broadcast) in a `Vec` or an [`Array`](super::Array), which the handle returns.
    pub fn start_broadcast<T: Element, D>(&self, mut data: D, root: usize) -> Handle<D>
    where
        D: DerefMut<Target = [T]> + Send + 'static,
    {
        self.start(move |group| group.broadcast(&mut data, root).map(|()| data))
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce<T: Element>(
        &self,
        data: Vec<T>,
        operator: impl Operator<T> + Send + 'static,
        root: usize,
    ) -> Handle<Option<Vec<T>>> {
        self.start(move |group| group.reduce(&data, operator, root))
    }

    /// Starts an [`all_reduce`](Self::all_reduce).
    pub fn start_all_reduce<T: Element, D>(
        &self,
        mut data: D,
        operator: impl Operator<T> + Send + 'static,
    ) -> Handle<D>
    where
        D: DerefMut<Target = [T]> + Send + 'static,
    {
        self.start(move |group| group.all_reduce(&mut data, operator).map(|()| data))
    }

    /// Starts a [`gather`](Self::gather).
    pub fn start_gather<T: Element>(&self, block: Vec<T>, root: usize) -> Handle<Option<Vec<T>>> {
        self.start(move |group| group.gather(&block, root))
    }

    /// Starts a [`scatter`](Self::scatter).
    pub fn start_scatter<T: Element>(&self, blocks: Vec<T>, len: usize, root: usize) -> Handle<Vec<T>> {
        self.start(move |group| group.scatter(&blocks, len, root))
    }

    /// Starts an [`all_gather`](Self::all_gather).
    pub fn start_all_gather<T: Element>(&self, block: Vec<T>) -> Handle<Vec<T>> {
        self.start(move |group| group.all_gather(&block))
    }

    /// Starts an [`all_to_all`](Self::all_to_all).
    pub fn start_all_to_all<T: Element, D>(&self, mut blocks: D) -> Handle<D>
    where
        D: DerefMut<Target = [T]> + Send + 'static,
    {
        self.start(move |group| group.all_to_all(&mut blocks).map(|()| blocks))
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter).
    pub fn start_reduce_scatter<T: Element>(
        &self,
        blocks: Vec<T>,
        operator: impl Operator<T> + Send + 'static,
    ) -> Handle<Vec<T>> {
        self.start(move |group| group.reduce_scatter(&blocks, operator))
    }

    /// Starts a [`scan`](Self::scan).
    pub fn start_scan<T: Element, D>(
        &self,
        mut data: D,
        operator: impl Operator<T> + Send + 'static,
    ) -> Handle<D>
    where
        D: DerefMut<Target = [T]> + Send + 'static,
    {
        self.start(move |group| group.scan(&mut data, operator).map(|()| data))
    }
}
