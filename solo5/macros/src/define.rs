//! `#[solo5::domain]`: the same record and sections that C's `SOLO5_DOMAIN` makes.

use proc_macro2::TokenStream;
use quote::quote;
use solo5_abi::domain::{Domain, MAX_NAME};
use syn::parse::Parser;
use syn::{Error, Expr, ForeignItemStatic, Result, parse_quote};

pub fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let (mut stack, mut heap): (Expr, Expr) = (parse_quote!(256 << 10), parse_quote!(1 << 20));
    let parser = syn::meta::parser(|option| {
        let size = match option.path.get_ident() {
            Some(name) if name == "stack" => &mut stack,
            Some(name) if name == "heap" => &mut heap,
            _ => return Err(option.error("expected `stack = BYTES` or `heap = BYTES`")),
        };
        *size = option.value()?.parse()?;
        Ok(())
    });
    parser.parse2(options)?;
    let ForeignItemStatic { attrs, vis, ident, ty, .. } = syn::parse2(item)?;
    let name = crate::name_of(&ident);
    if name.len() > MAX_NAME || !name.is_ascii() {
        return Err(Error::new(ident.span(), format!("a domain's name has at most {MAX_NAME} ASCII characters")));
    }
    let size = size_of::<Domain>();
    let assembly = format!(
        r#".pushsection .solo5.domain.{name}.0, "aw"; .balign 4096; .L{name}_start: .byte 0; .popsection
        .pushsection .solo5.domain.{name}.2, "aw"; .balign 4096; .L{name}_end: .popsection
        .pushsection .solo5.domains, "aw"; .balign 8; .globl {name}; .hidden {name}
        {name}: .quad 0, 0, 0, 0, .L{name}_start - {name}, .L{name}_end - {name}, {{}}, {{}}, 0, 0, 0, 0
        .ascii "{name}"; .org {name} + {size}; .popsection"#
    );
    Ok(quote! {
        ::core::arch::global_asm!(
            #assembly,
            const { let size: usize = #stack; size },
            const { let size: usize = #heap; size },
            options(att_syntax),
        );
        const _: fn(&#ty) -> &::solo5::domain::Domain = |it| it;
        unsafe extern "C" {
            #(#attrs)*
            #[link_name = #name]
            #vis safe static #ident: #ty;
        }
    })
}
