//! `#[solo5::inside]`: for a function, its entry and the glue on both sides of the gate.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::{Error, Expr, FnArg, Ident, Item, ItemFn, ItemTrait, Pat, Path, Result, ReturnType, Signature, Token};
use syn::{TraitItem, Type};

struct Options {
    domain: Path,
    retries: Option<Expr>,
    by: Option<Type>,
}

impl Parse for Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let domain = input.parse().map_err(|_| input.error("name the domain, as in #[solo5::inside(PARSER)]"))?;
        let mut options = Self { domain, retries: None, by: None };
        while input.parse::<Option<Token![,]>>()?.is_some() && !input.is_empty() {
            let (name, _): (Ident, Token![=]) = (input.parse()?, input.parse()?);
            match name.to_string().as_str() {
                "retries" => options.retries = Some(input.parse()?),
                "by" => options.by = Some(input.parse()?),
                _ => return Err(Error::new(name.span(), "expected `retries = N` or `by = TYPE`")),
            }
        }
        Ok(options)
    }
}

impl Options {
    /// Each static has a section of its own, since those that can't change have other flags.
    fn place(&self, variable: &Ident) -> TokenStream {
        let domain = crate::name_of(&self.domain.segments.last().expect("a path has a segment").ident);
        let section = format!(".solo5.domain.{domain}.1.{variable}");
        let path = &self.domain;
        quote! {
            const _: fn() -> &'static ::solo5::domain::Domain = || &#path;
            #[unsafe(link_section = #section)]
        }
    }
}

pub fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let options: Options = syn::parse2(options)?;
    match (syn::parse2(item)?, &options.by, &options.retries) {
        (Item::Fn(ItemFn { attrs, vis, sig, block }), None, _) => {
            if let Some(receiver) = sig.receiver() {
                return Err(Error::new(receiver.span(), "`self` can't enter a domain; put the attribute on a trait"));
            }
            let (inputs, output, unsafety) = (&sig.inputs, &sig.output, &sig.unsafety);
            let function = gate(&options, &sig, &quote!(#unsafety fn inside(#inputs) #output #block))?;
            Ok(quote!(#(#attrs)* #vis #function))
        }
        (Item::Trait(item), Some(by), _) => proxy(&options, &item, by),
        (Item::Static(item), None, None) => {
            let place = options.place(&item.ident);
            Ok(quote!(#place #item))
        }
        _ => Err(Error::new(
            Span::call_site(),
            "expected a function, a static (without options), or a trait with `by = TYPE`, the type that implements it",
        )),
    }
}

/// The parameters but `self`, with a name made up for each that is a pattern.
fn parameters(signature: &Signature) -> (Vec<Ident>, Vec<&Type>) {
    let typed = signature.inputs.iter().filter_map(|input| if let FnArg::Typed(it) = input { Some(it) } else { None });
    let named = typed.enumerate().map(|(at, input)| match &*input.pat {
        Pat::Ident(name) if !name.ident.to_string().starts_with('_') => (name.ident.clone(), &*input.ty),
        _ => (format_ident!("argument_{at}"), &*input.ty),
    });
    named.unzip()
}

/// A function like `signature` that runs `definition`, a function named `inside`, in the domain.
fn gate(options: &Options, signature: &Signature, definition: &TokenStream) -> Result<TokenStream> {
    let Signature { ident, unsafety, .. } = signature;
    if !signature.generics.params.is_empty() || signature.asyncness.is_some() || signature.abi.is_some() {
        return Err(Error::new(ident.span(), "a domain's entry can't be generic, async or extern"));
    }
    let (names, types) = parameters(signature);
    let receiver = signature.receiver().map(|_| quote!(&self,));
    let output = if let ReturnType::Type(_, output) = &signature.output { quote!(#output) } else { quote!(()) };
    let domain = &options.domain;
    let retries = options.retries.as_ref().map_or(quote!(None), |retries| quote!(Some(#retries)));
    let received = names.iter().map(|_| quote!(::solo5::domain::Parameter::receive(_from)?));
    Ok(quote! {
        #unsafety fn #ident(#receiver #(mut #names: #types),*) -> ::core::result::Result<#output, ::solo5::domain::Error> {
            #definition
            unsafe extern "C" fn enter(sent: usize) -> usize {
                // SAFETY: only the gate calls this, for the function around it.
                unsafe { ::solo5::domain::serve(&#domain, sent, |_from| Ok(inside(#(#received),*))) }
            }
            #[unsafe(link_section = ".solo5.entries")]
            static ENTRY: ::solo5::domain::Entry = ::solo5::domain::Entry(enter, &raw const #domain);
            if #domain.is_running() {
                return Ok(#unsafety { inside(#(#names),*) });
            }
            // SAFETY: `enter` receives these arguments, and replies with that type.
            unsafe { ::solo5::domain::call(&#domain, &ENTRY, #retries, [#(&mut #names),*]) }
        }
    })
}

fn proxy(options: &Options, item: &ItemTrait, by: &Type) -> Result<TokenStream> {
    let ItemTrait { vis, ident, .. } = item;
    let (proxy, instance) = (format_ident!("{ident}Proxy"), format_ident!("INSTANCE"));
    let mut methods = Vec::new();
    for member in &item.items {
        let method = match member {
            TraitItem::Fn(method) if method.sig.receiver().is_some_and(|it| it.reference.is_some()) => method,
            _ => return Err(Error::new(member.span(), "a domain's trait has only methods of `&self` or `&mut self`")),
        };
        let (names, types) = parameters(&method.sig);
        let Signature { ident: name, output, unsafety, .. } = &method.sig;
        let definition = quote! {
            #unsafety fn inside(#(#names: #types),*) #output {
                #instance.with(|instance| #unsafety { <#by as #ident>::#name(instance, #(#names),*) })
            }
        };
        let documentation = method.attrs.iter().filter(|it| it.path().is_ident("doc"));
        let function = gate(options, &method.sig, &definition)?;
        methods.push(quote!(#(#documentation)* #vis #function));
    }
    let place = options.place(&instance);
    let documentation = format!("Calls the one [`{ident}`] that lives in its domain.");
    Ok(quote! {
        #item
        #[doc = #documentation]
        #[derive(Clone, Copy, Debug, Default)]
        #vis struct #proxy;
        const _: () = {
            #place
            static #instance: ::solo5::domain::Instance<#by> = ::solo5::domain::Instance::empty();
            impl #proxy { #(#methods)* }
        };
    })
}
